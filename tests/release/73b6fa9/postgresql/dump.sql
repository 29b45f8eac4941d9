SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.account_turns (
    model text NOT NULL,
    account text NOT NULL,
    turn bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.accounts (
    id text NOT NULL,
    name text NOT NULL,
    webhook_secret text NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.activity (
    device text NOT NULL,
    at bigint NOT NULL,
    worker text NOT NULL,
    model text NOT NULL,
    seconds double precision NOT NULL,
    sync_s double precision NOT NULL,
    queued_s double precision NOT NULL,
    probed_s double precision NOT NULL,
    others_s double precision NOT NULL,
    utilized_s double precision NOT NULL,
    items double precision NOT NULL,
    queued_tokens double precision NOT NULL
);
CREATE TABLE public.admin_actions (
    id bigint NOT NULL,
    at double precision NOT NULL,
    source text NOT NULL,
    action text NOT NULL
);
CREATE SEQUENCE public.admin_actions_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.admin_actions_id_seq OWNED BY public.admin_actions.id;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.aliases (
    name text NOT NULL,
    model text NOT NULL,
    pooling text
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    account text NOT NULL,
    digest bytea NOT NULL,
    admin boolean NOT NULL,
    created_at double precision NOT NULL,
    requests_per_minute integer,
    tokens_per_minute integer,
    name text DEFAULT ''::text NOT NULL,
    hint text DEFAULT ''::text NOT NULL,
    expires_at double precision,
    revoked_at double precision,
    models json,
    token_budget bigint,
    max_queued_items bigint,
    tier text
);
CREATE TABLE public.attempts (
    delivery bigint NOT NULL,
    token bigint NOT NULL,
    at double precision NOT NULL,
    outcome text,
    seconds double precision,
    excerpt bytea
);
CREATE TABLE public.batches (
    id bigint NOT NULL,
    public_id text NOT NULL,
    account text NOT NULL,
    key_id text NOT NULL,
    model text NOT NULL,
    requested_model text NOT NULL,
    task text NOT NULL,
    state text NOT NULL,
    idempotency_key bytea,
    body_digest bytea,
    webhook_url text,
    webhook_secret text,
    trusted boolean NOT NULL,
    total bigint DEFAULT '0'::bigint NOT NULL,
    succeeded bigint DEFAULT '0'::bigint NOT NULL,
    failed bigint DEFAULT '0'::bigint NOT NULL,
    cancelled bigint DEFAULT '0'::bigint NOT NULL,
    prompt_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    completion_tokens bigint DEFAULT '0'::bigint NOT NULL,
    staged_at double precision,
    created_at double precision NOT NULL,
    started_at double precision,
    ended_at double precision,
    api text,
    details bytea,
    deadline double precision,
    ending text,
    errors bytea,
    input_file bigint,
    validated_at double precision
);
CREATE SEQUENCE public.batches_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.batches_id_seq OWNED BY public.batches.id;
CREATE TABLE public.deliveries (
    id bigint NOT NULL,
    webhook_id text NOT NULL,
    event bigint NOT NULL,
    subscription text NOT NULL,
    receiver text NOT NULL,
    url text NOT NULL,
    secret text NOT NULL,
    trusted boolean NOT NULL,
    state text NOT NULL,
    token bigint DEFAULT '0'::bigint NOT NULL,
    attempts bigint DEFAULT '0'::bigint NOT NULL,
    last_outcome text,
    due_at double precision,
    offered_at double precision
);
CREATE SEQUENCE public.deliveries_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.deliveries_id_seq OWNED BY public.deliveries.id;
CREATE TABLE public.endpoints (
    id text NOT NULL,
    account text NOT NULL,
    name bytea NOT NULL,
    url text NOT NULL,
    secret text NOT NULL,
    event_types json NOT NULL,
    trusted boolean NOT NULL,
    created_at double precision NOT NULL,
    old_secret text,
    old_secret_until double precision,
    queue text,
    model text,
    disabled boolean,
    updated_at double precision
);
CREATE TABLE public.events (
    id bigint NOT NULL,
    batch bigint NOT NULL,
    type text NOT NULL,
    failure bytea,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.events_id_seq OWNED BY public.events.id;
CREATE TABLE public.file_chunks (
    file bigint NOT NULL,
    number integer NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.files (
    id bigint NOT NULL,
    public_id text NOT NULL,
    account text NOT NULL,
    name bytea,
    size bigint,
    created_at double precision NOT NULL,
    expires_at double precision,
    batch bigint,
    of_failures boolean,
    keep_s double precision
);
CREATE SEQUENCE public.files_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.files_id_seq OWNED BY public.files.id;
CREATE TABLE public.internal_secrets (
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.items (
    batch bigint NOT NULL,
    "position" integer NOT NULL,
    number integer NOT NULL,
    token bigint DEFAULT '0'::bigint NOT NULL,
    crashes bigint DEFAULT '0'::bigint NOT NULL,
    worker text,
    claimed_at double precision
);
ALTER TABLE ONLY public.items ALTER COLUMN batch SET STATISTICS 0;
CREATE TABLE public.latencies (
    at bigint NOT NULL,
    model text NOT NULL,
    measure text NOT NULL,
    beside_queue boolean NOT NULL,
    bin integer NOT NULL,
    requests bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.models (
    name text NOT NULL,
    context_length integer NOT NULL,
    controls bytea NOT NULL,
    turn bigint DEFAULT '0'::bigint NOT NULL,
    created_at double precision NOT NULL,
    prices bytea,
    abilities bytea
);
CREATE TABLE public.payloads (
    batch bigint NOT NULL,
    number integer NOT NULL,
    external_reference bytea,
    body bytea NOT NULL
);
ALTER TABLE ONLY public.payloads ALTER COLUMN batch SET STATISTICS 0;
CREATE TABLE public.ranges (
    id bigint NOT NULL,
    model text NOT NULL,
    account text NOT NULL,
    batch bigint NOT NULL,
    start integer NOT NULL,
    stop integer NOT NULL,
    turn bigint DEFAULT '0'::bigint NOT NULL
);
CREATE SEQUENCE public.ranges_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.ranges_id_seq OWNED BY public.ranges.id;
CREATE TABLE public.results (
    batch bigint NOT NULL,
    number integer NOT NULL,
    sequence integer NOT NULL,
    body bytea NOT NULL,
    failed boolean
);
ALTER TABLE ONLY public.results ALTER COLUMN batch SET STATISTICS 0;
CREATE TABLE public.sessions (
    digest bytea NOT NULL,
    key_digest bytea NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.task_loops (
    name text NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.usage (
    account text NOT NULL,
    key_id text NOT NULL,
    model text NOT NULL,
    tier text NOT NULL,
    day date NOT NULL,
    requests bigint DEFAULT '0'::bigint NOT NULL,
    prompt_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    completion_tokens bigint DEFAULT '0'::bigint NOT NULL,
    priced_requests bigint DEFAULT '0'::bigint NOT NULL,
    nanodollars bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.workers (
    name text NOT NULL,
    id text NOT NULL,
    model text NOT NULL,
    url text NOT NULL,
    device_kind text NOT NULL,
    device_uuid text,
    lease_s double precision NOT NULL,
    expires_at double precision NOT NULL,
    slots integer DEFAULT 64 NOT NULL,
    draining boolean DEFAULT false NOT NULL,
    gate_closed boolean DEFAULT false NOT NULL,
    snapshot bytea
);
ALTER TABLE ONLY public.admin_actions ALTER COLUMN id SET DEFAULT nextval('public.admin_actions_id_seq'::regclass);
ALTER TABLE ONLY public.batches ALTER COLUMN id SET DEFAULT nextval('public.batches_id_seq'::regclass);
ALTER TABLE ONLY public.deliveries ALTER COLUMN id SET DEFAULT nextval('public.deliveries_id_seq'::regclass);
ALTER TABLE ONLY public.events ALTER COLUMN id SET DEFAULT nextval('public.events_id_seq'::regclass);
ALTER TABLE ONLY public.files ALTER COLUMN id SET DEFAULT nextval('public.files_id_seq'::regclass);
ALTER TABLE ONLY public.ranges ALTER COLUMN id SET DEFAULT nextval('public.ranges_id_seq'::regclass);
INSERT INTO public.account_turns VALUES ('r', '6f73da9168b4491e81709e53238b939a', 1);
INSERT INTO public.account_turns VALUES ('e', '6f73da9168b4491e81709e53238b939a', 21);
INSERT INTO public.account_turns VALUES ('m', '6f73da9168b4491e81709e53238b939a', 102);
INSERT INTO public.account_turns VALUES ('samples', '6f73da9168b4491e81709e53238b939a', 8);
INSERT INTO public.account_turns VALUES ('m', '1c10e770c94a489da83060a7c238a75b', 0);
INSERT INTO public.accounts VALUES ('434cbc44d7d14dae80a1128ba1544c17', 'admin', 'whsec_HmL94nk9iH6nshLavoVVqg1cECgy3v0FS/ueuwJDoQI=', 1798280086.338783);
INSERT INTO public.accounts VALUES ('6f73da9168b4491e81709e53238b939a', 'alice', 'whsec_u0H6gmPbi4sTR2D0DtfpWaRpAlfOxzJAJxNpvYRravk=', 1798280086.343997);
INSERT INTO public.accounts VALUES ('1c10e770c94a489da83060a7c238a75b', 'bob', 'whsec_6QqSzM6yL8dAxPns9z0grlNNb/TW5MR5YTWYvXOSLBc=', 1798280086.523869);
INSERT INTO public.activity VALUES ('GPU-0', 1798280080, 'killed/0', 'samples', 10, 2, 3, 8, 1, 6, 7, 90);
INSERT INTO public.admin_actions VALUES (1, 1798280086.509752, 'the API at 127.0.0.1', 'Set the controls of attached: {"paused": true, "slack": 0.1, "min_share": 0.2, "max_wait_s": 60.0, "max_queued": 9, "gate_close": 0.8, "gate_open": 0.4}');
INSERT INTO public.admin_actions VALUES (2, 1798280086.516621, 'the API at 127.0.0.1', 'Set the prices of m: {"input": 3.0, "cached_input": 1.0, "output": 15.0, "queued_discount": 0.25}');
INSERT INTO public.admin_actions VALUES (3, 1798280086.532064, 'the API at 127.0.0.1', 'Created the key key_36d7221993f49aa42b9bf4eb for bob: {"name": "limited", "expires_at": 1800872086.5180185, "models": ["m"], "requests_per_minute": 60, "tokens_per_minute": 9000, "token_budget": 1000000, "max_queued_items": 50, "tier": "flex"}');
INSERT INTO public.admin_actions VALUES (4, 1798280086.542688, 'the API at 127.0.0.1', 'Created the key key_bf4f4805731f228af7e65b06 for alice: {}');
INSERT INTO public.admin_actions VALUES (5, 1798280086.55378, 'the API at 127.0.0.1', 'Revoked the key key_bf4f4805731f228af7e65b06 of alice');
INSERT INTO public.admin_actions VALUES (6, 1798280086.601336, 'the API at 127.0.0.1', 'Logged in');
INSERT INTO public.admin_actions VALUES (7, 1798280090.144902, 'the API at 127.0.0.1', 'Sent a test to the endpoint 802962a3568e42f8a268dcacf9a590fc');
INSERT INTO public.alembic_version VALUES ('0005');
INSERT INTO public.aliases VALUES ('@cf/moonshotai/kimi-k2.5', 'm', NULL);
INSERT INTO public.aliases VALUES ('e-cls', 'e', 'cls');
INSERT INTO public.api_keys VALUES ('key_admin', '434cbc44d7d14dae80a1128ba1544c17', '\x37ad48f6764c66f3e06c07ac0cfa55d5e282c98c39804baa94644de7324ef84e', true, 1798280086.3419, NULL, NULL, '', '', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.api_keys VALUES ('key_f41a42a8fe1ae33efc6a0f08', '6f73da9168b4491e81709e53238b939a', '\xf844a9b891f5df8106951216c9a2d67406071d3f020510dfd457af7f44c93068', false, 1798280086.345864, NULL, NULL, '', 'e0f1', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.api_keys VALUES ('key_36d7221993f49aa42b9bf4eb', '1c10e770c94a489da83060a7c238a75b', '\x6388f050331a27a68599568a3f2ec49df0b6c15c1ec682b9d8cdd1483b9a6f1a', false, 1798280086.52631, 60, 9000, 'limited', '5d55', 1800872086.5180185, NULL, '["m"]', 1000000, 50, 'flex');
INSERT INTO public.api_keys VALUES ('key_bf4f4805731f228af7e65b06', '6f73da9168b4491e81709e53238b939a', '\x4684b537d1a59dbe52eecdd39a3d7430be16dcc5d67b571e9719e18fcf51dfb8', false, 1798280086.538095, NULL, NULL, '', 'd6a7', NULL, 1798280086.54971, NULL, NULL, NULL, NULL);
INSERT INTO public.attempts VALUES (2, 1, 1798280087.285644, 'HTTP 503', 0.04903109499991842, '\x7361696420ff');
INSERT INTO public.attempts VALUES (1, 1, 1798280087.250592, 'HTTP 503', 0.07044566099989424, '\x7361696420ff');
INSERT INTO public.attempts VALUES (3, 1, 1798280087.301465, 'HTTP 200', 0.08600739100006649, '\x7361696420ff');
INSERT INTO public.attempts VALUES (4, 1, 1798280087.313548, 'HTTP 503', 0.07436282599996957, '\x7361696420ff');
INSERT INTO public.attempts VALUES (7, 1, 1798280087.320342, 'HTTP 503', 0.0804593930001829, '\x7361696420ff');
INSERT INTO public.attempts VALUES (8, 1, 1798280087.329288, 'HTTP 503', 0.09087285300006442, '\x7361696420ff');
INSERT INTO public.attempts VALUES (6, 1, 1798280087.314757, 'HTTP 503', 0.10880194900005336, '\x7361696420ff');
INSERT INTO public.attempts VALUES (9, 1, 1798280087.338818, 'HTTP 503', 0.15199786000016502, '\x7361696420ff');
INSERT INTO public.attempts VALUES (14, 1, 1798280087.626949, 'HTTP 503', 0.020522998999922493, '\x7361696420ff');
INSERT INTO public.attempts VALUES (10, 1, 1798280087.627682, 'HTTP 503', 0.01725225799987129, '\x7361696420ff');
INSERT INTO public.attempts VALUES (13, 1, 1798280087.629622, 'HTTP 503', 0.02787120700008927, '\x7361696420ff');
INSERT INTO public.attempts VALUES (18, 1, 1798280087.647229, 'HTTP 503', 0.03900609700008317, '\x7361696420ff');
INSERT INTO public.attempts VALUES (15, 1, 1798280087.635525, 'HTTP 503', 0.044373938000035196, '\x7361696420ff');
INSERT INTO public.attempts VALUES (19, 1, 1798280087.660077, 'HTTP 503', 0.021213521999925433, '\x7361696420ff');
INSERT INTO public.attempts VALUES (16, 1, 1798280087.641768, 'HTTP 503', 0.047263743999792496, '\x7361696420ff');
INSERT INTO public.attempts VALUES (11, 1, 1798280087.641056, 'HTTP 200', 0.05901315000005525, '\x7361696420ff');
INSERT INTO public.attempts VALUES (24, 1, 1798280087.832437, 'HTTP 503', 0.030881312000019534, '\x7361696420ff');
INSERT INTO public.attempts VALUES (20, 1, 1798280087.830587, 'HTTP 410', 0.029941708000023937, '\x7361696420ff');
INSERT INTO public.attempts VALUES (21, 1, 1798280087.826515, 'HTTP 503', 0.03732133300013629, '\x7361696420ff');
INSERT INTO public.attempts VALUES (23, 1, 1798280087.829291, 'HTTP 503', 0.03384376600001815, '\x7361696420ff');
INSERT INTO public.attempts VALUES (22, 1, 1798280087.839491, 'HTTP 503', 0.04702870100004475, '\x7361696420ff');
INSERT INTO public.attempts VALUES (25, 1, 1798280087.83303, 'HTTP 503', 0.056900371999972776, '\x7361696420ff');
INSERT INTO public.attempts VALUES (28, 1, 1798280087.840113, 'HTTP 503', 0.054738585999984934, '\x7361696420ff');
INSERT INTO public.attempts VALUES (27, 1, 1798280087.836759, 'HTTP 410', 0.062060886000153914, '\x7361696420ff');
INSERT INTO public.attempts VALUES (36, 1, 1798280088.049021, 'HTTP 503', 0.038705566000089675, '\x7361696420ff');
INSERT INTO public.attempts VALUES (29, 1, 1798280088.027456, 'HTTP 503', 0.03638716699992983, '\x7361696420ff');
INSERT INTO public.attempts VALUES (33, 1, 1798280088.040173, 'HTTP 503', 0.05108537699993576, '\x7361696420ff');
INSERT INTO public.attempts VALUES (34, 1, 1798280088.04854, 'HTTP 503', 0.041483667000193236, '\x7361696420ff');
INSERT INTO public.attempts VALUES (31, 1, 1798280088.03928, 'HTTP 503', 0.04661307400010628, '\x7361696420ff');
INSERT INTO public.attempts VALUES (30, 1, 1798280088.047888, 'HTTP 503', 0.0542446279998785, '\x7361696420ff');
INSERT INTO public.attempts VALUES (35, 1, 1798280088.058816, 'HTTP 503', 0.05363981100003912, '\x7361696420ff');
INSERT INTO public.attempts VALUES (32, 1, 1798280088.039678, 'HTTP 503', 0.06689723799991043, '\x7361696420ff');
INSERT INTO public.attempts VALUES (41, 1, 1798280088.244995, 'HTTP 503', 0.053050170999995316, '\x7361696420ff');
INSERT INTO public.attempts VALUES (38, 1, 1798280088.245993, 'HTTP 503', 0.04309760000001006, '\x7361696420ff');
INSERT INTO public.attempts VALUES (37, 1, 1798280088.230497, 'HTTP 503', 0.0740358099999412, '\x7361696420ff');
INSERT INTO public.attempts VALUES (39, 1, 1798280088.253728, 'HTTP 503', 0.04251946299996234, '\x7361696420ff');
INSERT INTO public.attempts VALUES (40, 1, 1798280088.236823, 'HTTP 503', 0.05106669399992825, '\x7361696420ff');
INSERT INTO public.attempts VALUES (42, 1, 1798280088.248644, 'HTTP 503', 0.034932519999983924, '\x7361696420ff');
INSERT INTO public.attempts VALUES (44, 1, 1798280088.433971, 'HTTP 503', 0.014419351000015013, '\x7361696420ff');
INSERT INTO public.attempts VALUES (43, 1, 1798280088.430544, 'HTTP 503', 0.021616911000137407, '\x7361696420ff');
INSERT INTO public.attempts VALUES (1, 2, 1798280089.044922, 'HTTP 503', 0.035707903999991686, '\x7361696420ff');
INSERT INTO public.attempts VALUES (6, 2, 1798280089.042816, 'HTTP 503', 0.04306674899999052, '\x7361696420ff');
INSERT INTO public.attempts VALUES (8, 2, 1798280089.048233, 'HTTP 503', 0.03593515199986541, '\x7361696420ff');
INSERT INTO public.attempts VALUES (25, 2, 1798280089.064482, 'HTTP 503', 0.05006206400003066, '\x7361696420ff');
INSERT INTO public.attempts VALUES (13, 2, 1798280089.067055, 'HTTP 503', 0.05541187399990122, '\x7361696420ff');
INSERT INTO public.attempts VALUES (18, 2, 1798280089.084831, 'HTTP 503', 0.04166436400009843, '\x7361696420ff');
INSERT INTO public.attempts VALUES (21, 2, 1798280089.24901, 'HTTP 503', 0.053851208999958544, '\x7361696420ff');
INSERT INTO public.attempts VALUES (16, 2, 1798280089.250088, 'HTTP 503', 0.05367303899993203, '\x7361696420ff');
INSERT INTO public.attempts VALUES (36, 2, 1798280089.27044, 'HTTP 503', 0.04789932200014846, '\x7361696420ff');
INSERT INTO public.attempts VALUES (24, 2, 1798280089.25569, 'HTTP 503', 0.057035445999872536, '\x7361696420ff');
INSERT INTO public.attempts VALUES (45, 1, 1798280089.259035, 'HTTP 503', 0.04214591899994957, '\x7361696420ff');
INSERT INTO public.attempts VALUES (29, 2, 1798280089.249268, 'HTTP 503', 0.06105619100003423, '\x7361696420ff');
INSERT INTO public.attempts VALUES (22, 2, 1798280089.25899, 'HTTP 503', 0.06497204800007239, '\x7361696420ff');
INSERT INTO public.attempts VALUES (46, 1, 1798280089.27785, 'HTTP 503', 0.04605164600002354, '\x7361696420ff');
INSERT INTO public.attempts VALUES (2, 2, 1798280090.184588, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (1, '297d094d-812f-43c4-838e-5b0ad9f5317a', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', '@cf/moonshotai/kimi-k2.5', 'generate', 'ended', '\x75490bd7b93e6fa7d18cfdea90cc6bcb983d5f3ea326249d2709ca6c94bc07ba', '\x4e3588b0c1d81f1c08572981561d6e488fdf8b587e9249746ecdf7e68a48d72c', NULL, NULL, false, 5, 4, 1, 0, 13, 0, 15, NULL, 1798280086.870329, 1798280086.975771, 1798280087.042765, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (7, 'bf6b35a7-971e-433c-a00b-2a759c56689b', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', '', '', '', 'ended', NULL, NULL, NULL, NULL, false, 0, 0, 0, 0, 0, 0, 0, NULL, 1798280087.202111, NULL, 1798280087.478392, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d3335613136336138343562633462356238393938363833323864336564666631222c22656e64706f696e74223a222f76312f636f6d706c6574696f6e73222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a6e756c6c7d', 1798366487.202111, 'invalid', '\x7b226f626a656374223a226c697374222c2264617461223a5b7b22636f6465223a22696e76616c69645f72657175657374222c226d657373616765223a2260626f64792e6d6f64656c60206d75737420626520746865206e616d65206f662061206d6f64656c2e222c22706172616d223a22626f64792e6d6f64656c222c226c696e65223a327d5d7d', 7, 1798280087.202111);
INSERT INTO public.batches VALUES (2, 'c6942b73-9854-4eba-9bb6-41c3885d44c9', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, 'http://127.0.0.1:46805/ok', NULL, false, 1, 0, 1, 0, 0, 0, 0, NULL, 1798280086.907645, 1798280086.975771, 1798280087.07494, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (3, '65044ea6-4156-4028-988c-9e99d130132e', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'e', 'e-cls', 'embed', 'ended', NULL, NULL, NULL, NULL, false, 2, 2, 0, 0, 3, 0, 0, NULL, 1798280086.926092, 1798280087.049309, 1798280087.087132, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (4, 'a1ec8c95-612a-466e-8e4a-75b53dfbdc84', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'r', 'r', 'rerank', 'ended', NULL, NULL, NULL, NULL, false, 1, 1, 0, 0, 2, 0, 0, NULL, 1798280086.946959, 1798280087.092784, 1798280087.113058, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (6, '61ff80f2-30d5-45bd-a1fe-7035e3356972', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'e', 'e', 'embed', 'ended', NULL, NULL, NULL, NULL, false, 1, 1, 0, 0, 1, 0, 0, NULL, 1798280087.154704, 1798280087.449113, 1798280087.524589, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d6236303030646363613332393439613361363931613833373134643364666638222c22656e64706f696e74223a222f76312f656d62656464696e6773222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a6e756c6c7d', 1798366487.154704, NULL, NULL, 4, 1798280087.231608);
INSERT INTO public.batches VALUES (9, 'c2797f60-ee6f-4e25-82a3-619b848d3dad', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 1, 1, 0, 0, 3, 0, 1, NULL, 1798280087.416678, 1798280087.529552, 1798280087.578784, 'response', '\x7b226d61785f6f75747075745f746f6b656e73223a312c226261636b67726f756e64223a747275657d', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (5, '28fa4e17-3360-407b-8e86-93f2771072c9', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', '\x4bb24efc9641afc5ded1ca77eabb6e2fcf062d2112ccd61bd8bd6acd89180bae', '\x2a21ddbb1fe5afbace31ee1e0dcd6979006a06571f7bf832dfab029a10fb5e41', NULL, NULL, false, 2, 1, 1, 0, 2, 0, 2, NULL, 1798280087.09247, 1798280087.21768, 1798280087.33167, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d6538373762623964346237303438343262366662383862623032633830353561222c22656e64706f696e74223a222f76312f636861742f636f6d706c6574696f6e73222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a7b2261223a22c3a9227d7d', 1798366487.09247, NULL, NULL, 1, 1798280087.167496);
INSERT INTO public.batches VALUES (11, 'ec8e48fd-efc7-4068-9e60-89619872dd39', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 1, 0, 0, 1, 0, 0, 0, NULL, 1798280087.56796, NULL, 1798280087.60001, 'response', '\x7b226261636b67726f756e64223a747275657d', NULL, 'cancelled', NULL, NULL, NULL);
INSERT INTO public.batches VALUES (14, '61481177-feb1-4eda-b98e-aec8b19813bf', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 2, 1, 0, 1, 1, 0, 1, NULL, 1798280087.987494, 1798280088.169329, 1798280088.30804, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d3338613066356261653766353431373438323233656466376437316361646435222c22656e64706f696e74223a222f76312f726573706f6e736573222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a6e756c6c7d', 1798366487.987494, 'cancelled', NULL, 13, 1798280088.015073);
INSERT INTO public.batches VALUES (8, '5613776f-5ddf-4e04-ba1f-3d91fba87020', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', '\xa9f4b3d22a523fdada41c85c175425bcd15b32b4cd0f54d9433accd52d7195a1', '\x6eb2e36e08d4b7e88e6f1c38d793bf34736d985e84260fe430031c879f2f2b3b', NULL, NULL, false, 1, 1, 0, 0, 7, 0, 7, NULL, 1798280087.239069, 1798280087.529552, 1798280087.561628, 'response', '\x7b22696e737472756374696f6e73223a2242652062726965662e222c226d65746164617461223a7b2261223a2262227d2c2274656d7065726174757265223a302e352c22746f6f6c73223a5b7b2274797065223a2266756e6374696f6e222c226e616d65223a2277656174686572222c226465736372697074696f6e223a22546865207765617468657220696e206120636974792e222c22706172616d6574657273223a7b2274797065223a226f626a656374227d7d5d2c22746f705f70223a302e392c226261636b67726f756e64223a747275657d', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (18, 'd97533a7-0c1d-46a0-9352-4867e292683e', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'queued', NULL, NULL, 'http://127.0.0.1:46805/own', 'whsec_c2xhY2t3YXRlciB0ZXN0IGRhdGEgb25seSEh', false, 2, 0, 0, 0, 0, 0, 0, NULL, 1798280089.916317, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (10, '06506f7a-dad7-4285-920b-f73cb704bab5', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 1, 0, 1, 0, 0, 0, 0, NULL, 1798280087.515426, 1798280087.613889, 1798280087.670072, 'response', '\x7b226261636b67726f756e64223a747275657d', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (12, 'dd1d8d4c-d85d-4f2f-a169-ce571548333d', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 1, 0, 0, 1, 0, 0, 0, NULL, 1798280087.741463, 1798280087.804525, 1798280088.997389, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d3661636365643330613933373437376561633966373432616135373138666563222c22656e64706f696e74223a222f76312f636f6d706c6574696f6e73222c22636f6d706c6574696f6e5f77696e646f77223a223173222c226d65746164617461223a6e756c6c7d', 1798280088.741463, 'expired', NULL, 10, 1798280087.783042);
INSERT INTO public.batches VALUES (13, 'bf68c5c6-02f3-4369-9a58-247dec218aa0', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 2, 1, 0, 1, 4, 0, 4, NULL, 1798280087.763217, 1798280087.804525, 1798280087.957192, NULL, NULL, NULL, 'cancelled', NULL, NULL, NULL);
INSERT INTO public.batches VALUES (16, 'dd7e8be0-be66-4880-bf26-347fea75f1e3', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'samples', 'samples', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 2, 2, 0, 0, 40, 32, 7, NULL, 1798280089.844671, 1798280089.861456, 1798280089.86682, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (15, '99a92afd-104c-472b-9fb9-47a6bdacf10e', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'samples', 'samples', 'generate', 'ended', NULL, NULL, NULL, NULL, false, 2, 1, 1, 0, 40, 32, 7, NULL, 1798280089.816226, 1798280089.831159, 1798280089.836133, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (17, 'a878d8af-44dd-4ae2-b034-26e0d1eccd16', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'samples', 'samples', 'generate', 'running', NULL, NULL, NULL, NULL, false, 6, 0, 0, 0, 0, 0, 0, NULL, 1798280089.876345, 1798280089.890551, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (19, '2274fe66-ff90-4613-8fe4-bbe89c38007c', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'e', 'e', 'embed', 'queued', NULL, NULL, 'http://127.0.0.1:46805/default', NULL, false, 1, 0, 0, 0, 0, 0, 0, NULL, 1798280089.929245, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (20, '395188ea-aa34-4c8c-9dfc-9a9b66f71fff', '1c10e770c94a489da83060a7c238a75b', 'key_36d7221993f49aa42b9bf4eb', 'm', 'm', 'generate', 'queued', NULL, NULL, NULL, NULL, false, 1, 0, 0, 0, 0, 0, 0, NULL, 1798280089.977938, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (21, '9c2026d5-c606-4111-8292-7bcc60971e62', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'queued', NULL, NULL, NULL, NULL, false, 1, 0, 0, 0, 0, 0, 0, NULL, 1798280089.994535, NULL, NULL, 'response', '\x7b226261636b67726f756e64223a747275657d', 1798287289.994535, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (24, '94d52d63-ac9f-4aab-bcdb-f399bab8935c', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'abandoned', NULL, NULL, NULL, NULL, false, 1, 0, 0, 1, 0, 0, 0, 1798280090.121195, 1798280090.099604, NULL, 1798280090.116558, NULL, NULL, NULL, 'cancelled', NULL, NULL, NULL);
INSERT INTO public.batches VALUES (25, 'bd033448-47ee-4971-ac40-4d25aa66ccbf', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'staging', NULL, NULL, NULL, NULL, false, 0, 0, 0, 0, 0, 0, 0, 1798280090.124572, 1798280090.124572, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES (22, '034874e0-13b3-4038-a0ef-77f1bfe575af', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'm', 'generate', 'queued', NULL, NULL, NULL, NULL, false, 1, 0, 0, 0, 0, 0, 0, NULL, 1798280090.024428, NULL, NULL, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d3934613137383930633232313436653762383262626531646433626666653736222c22656e64706f696e74223a222f76312f636f6d706c6574696f6e73222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a6e756c6c7d', 1798366490.024428, NULL, NULL, 16, 1798280090.050555);
INSERT INTO public.batches VALUES (23, 'e3ee67bb-6308-47a2-bef1-7fc0b7e82b0f', '6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', '', '', '', 'validating', NULL, NULL, NULL, NULL, false, 0, 0, 0, 0, 0, 0, 0, NULL, 1798280090.089417, NULL, NULL, 'batch', '\x7b22696e7075745f66696c655f6964223a2266696c652d6636323939656266333030303465343661393330363665323433643635636334222c22656e64706f696e74223a222f76312f636f6d706c6574696f6e73222c22636f6d706c6574696f6e5f77696e646f77223a22323468222c226d65746164617461223a6e756c6c7d', 1798366490.089417, NULL, NULL, 19, 1798280090.089417);
INSERT INTO public.batches VALUES (26, '7183e6ef-7249-41cc-b860-3941b1ef45fd', '6f73da9168b4491e81709e53238b939a', 'test', 'test', 'test', 'test', 'abandoned', NULL, NULL, NULL, NULL, false, 0, 0, 0, 0, 0, 0, 0, 1798366490.140045, 1798280090.140045, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.deliveries VALUES (17, 'msg_e46f9da74496482fb0ca7e712d91b99e', 10, '669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a queue://pulled', 'queue://pulled', '', false, 'waiting', 0, 0, NULL, NULL, 1798280087.253166);
INSERT INTO public.deliveries VALUES (3, 'msg_ad5588752da0474a8455653e5e87e031', 2, 'c6942b7398544eba9bb641c3885d44c9', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/ok', 'whsec_u0H6gmPbi4sTR2D0DtfpWaRpAlfOxzJAJxNpvYRravk=', false, 'delivered', 1, 1, 'HTTP 200', NULL, NULL);
INSERT INTO public.deliveries VALUES (26, 'msg_26d3076a9da44c9faf18bb13a6e413f6', 17, '669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a queue://pulled', 'queue://pulled', '', false, 'waiting', 0, 0, NULL, NULL, 1798280087.540769);
INSERT INTO public.deliveries VALUES (11, 'msg_bcfec1f2dfe4422e9b269dba3f1fa38d', 7, 'c6942b7398544eba9bb641c3885d44c9', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/ok', 'whsec_u0H6gmPbi4sTR2D0DtfpWaRpAlfOxzJAJxNpvYRravk=', false, 'delivered', 1, 1, 'HTTP 200', NULL, NULL);
INSERT INTO public.deliveries VALUES (20, 'msg_054e222118014eafa657849f245a197d', 13, 'e76eae9755f7498a9d0f51a348728807', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/gone', 'whsec_t+gIos4N6gdPzXGc2Ulqu7qz1YNQIypHXILg8FR3Hc4=', false, 'failed', 1, 1, 'HTTP 410', NULL, NULL);
INSERT INTO public.deliveries VALUES (27, 'msg_e3251a1bbc13457a8e52d985ef5008cd', 18, 'e76eae9755f7498a9d0f51a348728807', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/gone', 'whsec_t+gIos4N6gdPzXGc2Ulqu7qz1YNQIypHXILg8FR3Hc4=', false, 'failed', 1, 1, 'HTTP 410', NULL, NULL);
INSERT INTO public.deliveries VALUES (1, 'msg_20d348edfa1d4658bd5edbfac049fdbb', 1, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.5530787, NULL);
INSERT INTO public.deliveries VALUES (6, 'msg_27cc723f66094d7c9d9d268470cec695', 4, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.1417894, NULL);
INSERT INTO public.deliveries VALUES (8, 'msg_694e81622af148228271a51f1a887dde', 5, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.0598464, NULL);
INSERT INTO public.deliveries VALUES (16, 'msg_38d3aa96271943628e4ef46a468fe92b', 10, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280091.570557, NULL);
INSERT INTO public.deliveries VALUES (59, 'msg_7a6ffc0d7fba450c95e229edc138479c', 47, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280090.108589, NULL);
INSERT INTO public.deliveries VALUES (12, 'msg_07ed9b5c4b75498cb44625ad12850f48', 6, '669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a queue://pulled', 'queue://pulled', '', false, 'waiting', 1, 1, NULL, NULL, 1798280120.157365);
INSERT INTO public.deliveries VALUES (5, 'msg_0b2da94d23654fb0b508424c25ed3920', 3, '669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a queue://pulled', 'queue://pulled', '', false, 'delivered', 1, 1, 'acknowledged', NULL, NULL);
INSERT INTO public.deliveries VALUES (4, 'msg_08ce09b3225b442d88f6ab03a2f479fd', 3, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (7, 'msg_dfba395fd509404b941a00d8b2558a8e', 4, '603f836b2fae46fda3e333239a7fa69a', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/pushed', 'queue-token', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (9, 'msg_d8e1797452234a92a9655078950289ef', 6, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (2, 'msg_117c8ea36dd94211b24d6d677a483c8e', 2, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'sending', 2, 2, 'HTTP 503', 1798280110.183563, NULL);
INSERT INTO public.deliveries VALUES (32, 'msg_b0e2baf746404835bf378872e53d4cb5', 22, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280090.0065658, NULL);
INSERT INTO public.deliveries VALUES (37, 'msg_901ca479c5b344da8f9ade46b5ddaffd', 27, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280090.1024125, NULL);
INSERT INTO public.deliveries VALUES (43, 'msg_cc1fc4d7a1c746149b4bb0a952333382', 33, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280090.09699, NULL);
INSERT INTO public.deliveries VALUES (13, 'msg_787c2a6f2bf84935ae0389a75a0fc0ee', 8, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.2620063, NULL);
INSERT INTO public.deliveries VALUES (21, 'msg_245e67831b1b4b2588b437e1e7f15581', 13, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.4409597, NULL);
INSERT INTO public.deliveries VALUES (24, 'msg_8b45193c56944d3998f8bce3a9ac1873', 16, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.456257, NULL);
INSERT INTO public.deliveries VALUES (22, 'msg_f02d0c540e0a4d9a8971c165f6c30e4c', 14, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.62481, NULL);
INSERT INTO public.deliveries VALUES (49, 'msg_2d2032fbc97b4a86b51975ee1bf202ff', 39, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.8523, NULL);
INSERT INTO public.deliveries VALUES (14, 'msg_3c46da31ee794a5da78e3947bfd1a0b4', 8, '603f836b2fae46fda3e333239a7fa69a', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/pushed', 'queue-token', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (15, 'msg_48855500577047c395abed20e7576f9d', 9, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (23, 'msg_5418fd70af3c4355b5d8c7053e150443', 15, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (34, 'msg_bbe1c98f9ead4afdbd509e34dfc9fbf5', 24, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (33, 'msg_f2805c1d718041a1a995b11cb130e4c0', 23, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (35, 'msg_e0dcb7daf0984b6098f9efb4eb687f4e', 25, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (47, 'msg_3ee360eb3c614f8f90d53b77f7036421', 37, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 1, 0, NULL, 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (39, 'msg_52d643850b9942b0b3ba9897e479af0d', 29, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280090.2013648, NULL);
INSERT INTO public.deliveries VALUES (42, 'msg_e27ba7e061434c04b35832446be606a4', 32, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280090.044211, NULL);
INSERT INTO public.deliveries VALUES (25, 'msg_51f73c7a718949929bece89d6b172238', 17, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.2910156, NULL);
INSERT INTO public.deliveries VALUES (18, 'msg_bcc30bba826741379eb03b9935eebd32', 11, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280091.8205903, NULL);
INSERT INTO public.deliveries VALUES (36, 'msg_69e9468d7402444d84774f0f4a17c36b', 26, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.2551343, NULL);
INSERT INTO public.deliveries VALUES (29, 'msg_586ca858847f469dabbc838d761554e0', 19, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 2, 2, 'HTTP 503', 1798280092.1053376, NULL);
INSERT INTO public.deliveries VALUES (45, 'msg_e1f96f0603bc40e99cad419d0d034b50', 35, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280091.3631673, NULL);
INSERT INTO public.deliveries VALUES (46, 'msg_9a9623b38b0e42f5a2dc2f99b5a7f4c7', 36, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 1, 1, 'HTTP 503', 1798280091.2172287, NULL);
INSERT INTO public.deliveries VALUES (48, 'msg_e15d6863cc41489581732c37eef5b93d', 38, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.839334, NULL);
INSERT INTO public.deliveries VALUES (57, 'msg_b905cc8f91c646c798ec08b45aebd4f7', 45, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280090.002346, NULL);
INSERT INTO public.deliveries VALUES (10, 'msg_f7ed06d39da44470b3cfc4fe1d5fb4ce', 7, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (19, 'msg_405627b32537496b95f9ca44be8b25fa', 12, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (28, 'msg_5fb3ce48a9ef4382bb12bbd851bbc786', 18, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (41, 'msg_2c4b536850ff43a1ae22ad0029284abe', 31, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (40, 'msg_33f7ea8f2b8e4b54abb17d20bbc10b3c', 30, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (30, 'msg_1d99005e184c42bd81b111568498de60', 20, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (31, 'msg_7ef9561f2e554fae95b2f72bde557a25', 21, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (38, 'msg_8158f45780f84d5fae6cb2c574f50364', 28, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (44, 'msg_89bbff8f4acd4e5a94f3feb0a2a41045', 34, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'handed_out', 2, 1, 'HTTP 503', 1798280093.179471, NULL);
INSERT INTO public.deliveries VALUES (50, 'msg_6f5fa8627e71409f86c3899484ac8fdf', 40, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.870453, NULL);
INSERT INTO public.deliveries VALUES (52, 'msg_6d5d16c30f2e4159925503748df6f1bd', 42, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.923195, NULL);
INSERT INTO public.deliveries VALUES (53, 'msg_cc94d29877eb43e099d8d8c4487349b8', 42, 'd97533a70c1d46a093524867e292683e', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/own', 'whsec_c2xhY2t3YXRlciB0ZXN0IGRhdGEgb25seSEh', false, 'waiting', 0, 0, NULL, 1798280089.923834, NULL);
INSERT INTO public.deliveries VALUES (58, 'msg_32e3cdb003a641d3b1d14a0cb0c23318', 46, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280090.058738, NULL);
INSERT INTO public.deliveries VALUES (60, 'msg_71cd6e8392c14c5eba682e3a4865ad37', 48, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280090.119551, NULL);
INSERT INTO public.deliveries VALUES (51, 'msg_18a4ccc63c2f46298ca0a4d5a1006057', 41, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.883308, NULL);
INSERT INTO public.deliveries VALUES (54, 'msg_e8af032829994ca18e3e8b47b8cd78c4', 43, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280089.936263, NULL);
INSERT INTO public.deliveries VALUES (55, 'msg_71abe30a2c88453f82e53007d5fe3fe5', 43, '669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a queue://pulled', 'queue://pulled', '', false, 'waiting', 0, 0, NULL, NULL, 1798280089.937088);
INSERT INTO public.deliveries VALUES (56, 'msg_f38c4662a75a4156b2654f11cda36d97', 43, '2274fe66ff9046138fe4bbe89c38007c', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/default', 'whsec_u0H6gmPbi4sTR2D0DtfpWaRpAlfOxzJAJxNpvYRravk=', false, 'waiting', 0, 0, NULL, 1798280089.937852, NULL);
INSERT INTO public.deliveries VALUES (61, 'msg_3c18d6fa80f44f63955f214d02dd230c', 49, '802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a 127.0.0.1 46805', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', false, 'waiting', 0, 0, NULL, 1798280090.142569, NULL);
INSERT INTO public.endpoints VALUES ('e76eae9755f7498a9d0f51a348728807', '6f73da9168b4491e81709e53238b939a', '\x676f6e65', 'http://127.0.0.1:46805/gone', 'whsec_t+gIos4N6gdPzXGc2Ulqu7qz1YNQIypHXILg8FR3Hc4=', '["batch.completed"]', false, 1798280086.610507, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.endpoints VALUES ('802962a3568e42f8a268dcacf9a590fc', '6f73da9168b4491e81709e53238b939a', '\x6576657279206576656e74', 'http://127.0.0.1:46805/all', 'whsec_pr/4rIEwX2XwGvsBaKuqjWLXwQ/uNxs9bDMWRVSj0Yg=', '["cf.workersAi.model.batch.queued", "cf.workersAi.model.batch.succeeded", "cf.workersAi.model.batch.failed", "batch.completed", "batch.failed", "batch.expired", "batch.cancelled", "response.completed", "response.failed", "response.cancelled", "response.incomplete"]', false, 1798280086.61785, 'whsec_IExchck6P+Msiysbqw6InCKpzSQEr3Jx85DwLnrEg1Q=', 1798366486.631779, NULL, NULL, NULL, 1798280086.625348);
INSERT INTO public.endpoints VALUES ('669f461a9c21427e903876b1fbe0a67a', '6f73da9168b4491e81709e53238b939a', '\x70756c6c6564', '', '', '["cf.workersAi.model.batch.queued", "cf.workersAi.model.batch.succeeded", "cf.workersAi.model.batch.failed"]', false, 1798280086.639409, NULL, NULL, 'pulled', 'e', false, 1798280086.639409);
INSERT INTO public.endpoints VALUES ('603f836b2fae46fda3e333239a7fa69a', '6f73da9168b4491e81709e53238b939a', '\x707573686564', 'http://127.0.0.1:46805/pushed', 'queue-token', '["cf.workersAi.model.batch.queued", "cf.workersAi.model.batch.succeeded", "cf.workersAi.model.batch.failed"]', false, 1798280086.647658, NULL, NULL, 'pushed', 'r', false, 1798280086.647658);
INSERT INTO public.endpoints VALUES ('ce6a97b66c8c44d999f5e764812a51a6', '6f73da9168b4491e81709e53238b939a', '\x6f6666', '', '', '["cf.workersAi.model.batch.queued", "cf.workersAi.model.batch.succeeded", "cf.workersAi.model.batch.failed"]', false, 1798280086.654873, NULL, NULL, 'off', NULL, true, 1798280086.654873);
INSERT INTO public.events VALUES (1, 1, 'cf.workersAi.model.batch.queued', NULL, 1798280086.894556);
INSERT INTO public.events VALUES (2, 2, 'cf.workersAi.model.batch.queued', NULL, 1798280086.919654);
INSERT INTO public.events VALUES (3, 3, 'cf.workersAi.model.batch.queued', NULL, 1798280086.934401);
INSERT INTO public.events VALUES (4, 4, 'cf.workersAi.model.batch.queued', NULL, 1798280086.95679);
INSERT INTO public.events VALUES (5, 1, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.053243);
INSERT INTO public.events VALUES (6, 3, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.091257);
INSERT INTO public.events VALUES (7, 2, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a8696e7465726e616ca76d657373616765bf54686520736372697074206661696c6564207468697320726571756573742ea5706172616dc0', 1798280087.091917);
INSERT INTO public.events VALUES (8, 4, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.114932);
INSERT INTO public.events VALUES (9, 5, 'cf.workersAi.model.batch.queued', NULL, 1798280087.176591);
INSERT INTO public.events VALUES (10, 6, 'cf.workersAi.model.batch.queued', NULL, 1798280087.242987);
INSERT INTO public.events VALUES (11, 8, 'cf.workersAi.model.batch.queued', NULL, 1798280087.308554);
INSERT INTO public.events VALUES (12, 5, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.347675);
INSERT INTO public.events VALUES (13, 5, 'batch.completed', NULL, 1798280087.359134);
INSERT INTO public.events VALUES (14, 9, 'cf.workersAi.model.batch.queued', NULL, 1798280087.485153);
INSERT INTO public.events VALUES (15, 7, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64af696e76616c69645f72657175657374a76d657373616765d9314c696e6520323a2060626f64792e6d6f64656c60206d75737420626520746865206e616d65206f662061206d6f64656c2ea5706172616dc0', 1798280087.502788);
INSERT INTO public.events VALUES (16, 7, 'batch.failed', NULL, 1798280087.515997);
INSERT INTO public.events VALUES (17, 6, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.531788);
INSERT INTO public.events VALUES (18, 6, 'batch.completed', NULL, 1798280087.546154);
INSERT INTO public.events VALUES (19, 10, 'cf.workersAi.model.batch.queued', NULL, 1798280087.549364);
INSERT INTO public.events VALUES (20, 8, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.569851);
INSERT INTO public.events VALUES (21, 8, 'response.completed', NULL, 1798280087.575398);
INSERT INTO public.events VALUES (22, 9, 'cf.workersAi.model.batch.succeeded', NULL, 1798280087.58018);
INSERT INTO public.events VALUES (23, 11, 'cf.workersAi.model.batch.queued', NULL, 1798280087.58168);
INSERT INTO public.events VALUES (24, 9, 'response.incomplete', NULL, 1798280087.583167);
INSERT INTO public.events VALUES (25, 11, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a963616e63656c6c6564a76d657373616765b8546865206261746368207761732063616e63656c6c65642ea5706172616dc0', 1798280087.602832);
INSERT INTO public.events VALUES (26, 11, 'response.cancelled', NULL, 1798280087.605793);
INSERT INTO public.events VALUES (27, 10, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a8696e7465726e616ca76d657373616765bf54686520736372697074206661696c6564207468697320726571756573742ea5706172616dc0', 1798280087.682418);
INSERT INTO public.events VALUES (28, 10, 'response.failed', NULL, 1798280087.693466);
INSERT INTO public.events VALUES (29, 13, 'cf.workersAi.model.batch.queued', NULL, 1798280087.771822);
INSERT INTO public.events VALUES (30, 12, 'cf.workersAi.model.batch.queued', NULL, 1798280087.786211);
INSERT INTO public.events VALUES (31, 13, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a963616e63656c6c6564a76d657373616765b8546865206261746368207761732063616e63656c6c65642ea5706172616dc0', 1798280087.959358);
INSERT INTO public.events VALUES (32, 14, 'cf.workersAi.model.batch.queued', NULL, 1798280088.045703);
INSERT INTO public.events VALUES (33, 14, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a963616e63656c6c6564a76d657373616765b8546865206261746368207761732063616e63656c6c65642ea5706172616dc0', 1798280088.319332);
INSERT INTO public.events VALUES (34, 14, 'batch.cancelled', NULL, 1798280088.331651);
INSERT INTO public.events VALUES (35, 12, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a765787069726564a76d657373616765ba54686520626174636827732077696e646f7720636c6f7365642ea5706172616dc0', 1798280088.999347);
INSERT INTO public.events VALUES (36, 12, 'batch.expired', NULL, 1798280089.001513);
INSERT INTO public.events VALUES (37, 15, 'cf.workersAi.model.batch.queued', NULL, 1798280089.822578);
INSERT INTO public.events VALUES (38, 15, 'cf.workersAi.model.batch.succeeded', NULL, 1798280089.838289);
INSERT INTO public.events VALUES (39, 16, 'cf.workersAi.model.batch.queued', NULL, 1798280089.851325);
INSERT INTO public.events VALUES (40, 16, 'cf.workersAi.model.batch.succeeded', NULL, 1798280089.868812);
INSERT INTO public.events VALUES (41, 17, 'cf.workersAi.model.batch.queued', NULL, 1798280089.882456);
INSERT INTO public.events VALUES (42, 18, 'cf.workersAi.model.batch.queued', NULL, 1798280089.922363);
INSERT INTO public.events VALUES (43, 19, 'cf.workersAi.model.batch.queued', NULL, 1798280089.935419);
INSERT INTO public.events VALUES (44, 20, 'cf.workersAi.model.batch.queued', NULL, 1798280089.984124);
INSERT INTO public.events VALUES (45, 21, 'cf.workersAi.model.batch.queued', NULL, 1798280090.001315);
INSERT INTO public.events VALUES (46, 22, 'cf.workersAi.model.batch.queued', NULL, 1798280090.057528);
INSERT INTO public.events VALUES (47, 24, 'cf.workersAi.model.batch.queued', NULL, 1798280090.107634);
INSERT INTO public.events VALUES (48, 24, 'cf.workersAi.model.batch.failed', '\x0383a46b696e64a963616e63656c6c6564a76d657373616765b8546865206261746368207761732063616e63656c6c65642ea5706172616dc0', 1798280090.118593);
INSERT INTO public.events VALUES (49, 26, 'slackwater.webhook.test', NULL, 1798280090.141259);
INSERT INTO public.file_chunks VALUES (1, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022612063686174227d5d7d7d0a7b22637573746f6d5f6964223a20226c696e652d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022612063686174227d5d2c20226e223a20307d7d');
INSERT INTO public.file_chunks VALUES (4, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f656d62656464696e6773222c2022626f6479223a207b226d6f64656c223a202265222c2022696e707574223a2022612070656172222c2022656e636f64696e675f666f726d6174223a2022626173653634227d7d');
INSERT INTO public.file_chunks VALUES (7, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c202270726f6d7074223a202261227d7d0a7b22637573746f6d5f6964223a20226c696e652d31222c202275726c223a20222f76312f636f6d706c6574696f6e73222c2022626f6479223a207b2270726f6d7074223a20226e6f206d6f64656c227d7d');
INSERT INTO public.file_chunks VALUES (10, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c202270726f6d7074223a202221626c6f636b227d7d');
INSERT INTO public.file_chunks VALUES (13, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f726573706f6e736573222c2022626f6479223a207b226d6f64656c223a20226d222c2022696e707574223a202261227d7d0a7b22637573746f6d5f6964223a20226c696e652d31222c202275726c223a20222f76312f726573706f6e736573222c2022626f6479223a207b226d6f64656c223a20226d222c2022696e707574223a202221626c6f636b227d7d');
INSERT INTO public.file_chunks VALUES (16, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c202270726f6d7074223a205b342c20355d2c20226c6f6770726f6273223a20317d7d');
INSERT INTO public.file_chunks VALUES (19, 0, '\x7b22637573746f6d5f6964223a20226c696e652d30222c202275726c223a20222f76312f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c202270726f6d7074223a20226e6f74207965742076616c696461746564227d7d');
INSERT INTO public.file_chunks VALUES (22, 0, '\x68616c6620616e2075706c6f6164');
INSERT INTO public.files VALUES (1, 'file-e877bb9d4b704842b6fb88bb02c8055a', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 271, 1798280086.967833, 1800872086.98468, NULL, NULL, NULL);
INSERT INTO public.files VALUES (4, 'file-b6000dcca32949a3a691a83714d3dff8', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 120, 1798280087.127895, 1800872087.138666, NULL, NULL, NULL);
INSERT INTO public.files VALUES (6, 'file-61ff80f230d545bda1fe7035e3356972-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f36316666383066323330643534356264613166653730333565333335363937322d6572726f72732e6a736f6e6c', NULL, 1798280087.156412, NULL, 6, true, 2592000);
INSERT INTO public.files VALUES (7, 'file-35a163a845bc4b5b899868328d3edff1', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 170, 1798280087.164645, 1800872087.174262, NULL, NULL, NULL);
INSERT INTO public.files VALUES (8, 'file-bf6b35a7971e433ca00b2a759c56689b-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f62663662333561373937316534333363613030623261373539633536363839622d6f75747075742e6a736f6e6c', NULL, 1798280087.208838, NULL, 7, false, 2592000);
INSERT INTO public.files VALUES (9, 'file-bf6b35a7971e433ca00b2a759c56689b-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f62663662333561373937316534333363613030623261373539633536363839622d6572726f72732e6a736f6e6c', NULL, 1798280087.20959, NULL, 7, true, 2592000);
INSERT INTO public.files VALUES (10, 'file-6acced30a937477eac9f742aa5718fec', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 93, 1798280087.639171, 1800872087.715, NULL, NULL, NULL);
INSERT INTO public.files VALUES (11, 'file-dd1d8d4cd85d4f2fa169ce571548333d-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f64643164386434636438356434663266613136396365353731353438333333642d6f75747075742e6a736f6e6c', NULL, 1798280087.744857, NULL, 12, false, 2592000);
INSERT INTO public.files VALUES (13, 'file-38a0f5bae7f541748223edf7d71cadd5', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 176, 1798280087.967387, 1800872087.978677, NULL, NULL, NULL);
INSERT INTO public.files VALUES (15, 'file-61481177feb14edab98eaec8b19813bf-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f36313438313137376665623134656461623938656165633862313938313362662d6572726f72732e6a736f6e6c', 196, 1798280087.989138, NULL, 14, true, 2592000);
INSERT INTO public.files VALUES (14, 'file-61481177feb14edab98eaec8b19813bf-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f36313438313137376665623134656461623938656165633862313938313362662d6f75747075742e6a736f6e6c', 894, 1798280087.988426, NULL, 14, false, 2592000);
INSERT INTO public.files VALUES (12, 'file-dd1d8d4cd85d4f2fa169ce571548333d-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f64643164386434636438356434663266613136396365353731353438333333642d6572726f72732e6a736f6e6c', 196, 1798280087.745732, NULL, 12, true, 2592000);
INSERT INTO public.files VALUES (5, 'file-61ff80f230d545bda1fe7035e3356972-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f36316666383066323330643534356264613166653730333565333335363937322d6f75747075742e6a736f6e6c', 394, 1798280087.155746, NULL, 6, false, 2592000);
INSERT INTO public.files VALUES (3, 'file-28fa4e173360407b8e8693f2771072c9-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f32386661346531373333363034303762386538363933663237373130373263392d6572726f72732e6a736f6e6c', 317, 1798280087.112017, NULL, 5, true, 86400);
INSERT INTO public.files VALUES (2, 'file-28fa4e173360407b8e8693f2771072c9-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f32386661346531373333363034303762386538363933663237373130373263392d6f75747075742e6a736f6e6c', 540, 1798280087.106445, NULL, 5, false, 86400);
INSERT INTO public.files VALUES (16, 'file-94a17890c22146e7b82bbe1dd3bffe76', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 106, 1798280090.008234, 1800872090.01498, NULL, NULL, NULL);
INSERT INTO public.files VALUES (17, 'file-034874e013b34038a0ef77f1bfe575af-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f30333438373465303133623334303338613065663737663162666535373561662d6f75747075742e6a736f6e6c', NULL, 1798280090.025815, NULL, 22, false, 2592000);
INSERT INTO public.files VALUES (18, 'file-034874e013b34038a0ef77f1bfe575af-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f30333438373465303133623334303338613065663737663162666535373561662d6572726f72732e6a736f6e6c', NULL, 1798280090.0266, NULL, 22, true, 2592000);
INSERT INTO public.files VALUES (19, 'file-f6299ebf30004e46a93066e243d65cc4', '6f73da9168b4491e81709e53238b939a', '\x656e7472c3a9652e6a736f6e6c', 104, 1798280090.072444, 1800872090.079484, NULL, NULL, NULL);
INSERT INTO public.files VALUES (20, 'file-e3ee67bb630847a2bef17fc0b7e82b0f-output', '6f73da9168b4491e81709e53238b939a', '\x62617463685f65336565363762623633303834376132626566313766633062376538326230662d6f75747075742e6a736f6e6c', NULL, 1798280090.091157, NULL, 23, false, 2592000);
INSERT INTO public.files VALUES (21, 'file-e3ee67bb630847a2bef17fc0b7e82b0f-errors', '6f73da9168b4491e81709e53238b939a', '\x62617463685f65336565363762623633303834376132626566313766633062376538326230662d6572726f72732e6a736f6e6c', NULL, 1798280090.092135, NULL, 23, true, 2592000);
INSERT INTO public.files VALUES (22, 'file-2c3129aa722a44408d9fc5af12a551dc', '6f73da9168b4491e81709e53238b939a', NULL, NULL, 1798280090.128172, 1798283690.129981, NULL, NULL, NULL);
INSERT INTO public.internal_secrets VALUES ('worker_token', 'bf01ebd39ad9fa5ae197657831b5d42d3fef08ce3ebd3250985035c8b5f2bd93');
INSERT INTO public.items VALUES (1, 0, 0, 1, 0, NULL, 1798280086.980517);
INSERT INTO public.items VALUES (1, 1, 1, 1, 0, NULL, 1798280086.980517);
INSERT INTO public.items VALUES (1, 2, 2, 1, 0, NULL, 1798280086.980517);
INSERT INTO public.items VALUES (1, 3, 3, 1, 0, NULL, 1798280086.980517);
INSERT INTO public.items VALUES (1, 4, 4, 1, 0, NULL, 1798280086.980517);
INSERT INTO public.items VALUES (2, 0, 0, 1, 0, NULL, 1798280086.977986);
INSERT INTO public.items VALUES (3, 0, 0, 1, 0, NULL, 1798280087.056108);
INSERT INTO public.items VALUES (3, 1, 1, 1, 0, NULL, 1798280087.056108);
INSERT INTO public.items VALUES (4, 0, 0, 1, 0, NULL, 1798280087.106177);
INSERT INTO public.items VALUES (5, 1, 1, 1, 0, NULL, 1798280087.222864);
INSERT INTO public.items VALUES (5, 0, 0, 1, 0, NULL, 1798280087.222864);
INSERT INTO public.items VALUES (6, 0, 0, 1, 0, NULL, 1798280087.454812);
INSERT INTO public.items VALUES (8, 0, 0, 1, 0, NULL, 1798280087.531275);
INSERT INTO public.items VALUES (9, 0, 0, 1, 0, NULL, 1798280087.532626);
INSERT INTO public.items VALUES (11, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (10, 0, 0, 1, 0, NULL, 1798280087.623804);
INSERT INTO public.items VALUES (13, 0, 0, 1, 0, NULL, 1798280087.806287);
INSERT INTO public.items VALUES (13, 1, 1, 1, 0, NULL, 1798280087.806287);
INSERT INTO public.items VALUES (14, 0, 0, 1, 0, NULL, 1798280088.172934);
INSERT INTO public.items VALUES (14, 1, 1, 1, 0, NULL, 1798280088.172934);
INSERT INTO public.items VALUES (12, 0, 0, 1, 0, NULL, 1798280087.805684);
INSERT INTO public.items VALUES (15, 0, 0, 1, 0, NULL, 1798280089.831729);
INSERT INTO public.items VALUES (15, 1, 1, 1, 0, NULL, 1798280089.831729);
INSERT INTO public.items VALUES (16, 0, 0, 1, 0, NULL, 1798280089.862054);
INSERT INTO public.items VALUES (16, 1, 1, 1, 0, NULL, 1798280089.862054);
INSERT INTO public.items VALUES (17, 3, 3, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (17, 4, 4, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (17, 5, 5, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (17, 0, 0, 2, 1, 'b63f5e7d385847469e8bd21840f8c4e4', 1798280089.901257);
INSERT INTO public.items VALUES (17, 1, 1, 1, 0, 'b63f5e7d385847469e8bd21840f8c4e4', 1798280089.90184);
INSERT INTO public.items VALUES (17, 2, 2, 1, 0, 'b63f5e7d385847469e8bd21840f8c4e4', 1798280089.90184);
INSERT INTO public.items VALUES (18, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (18, 1, 1, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (19, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (20, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (21, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (22, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.items VALUES (24, 0, 0, 0, 0, NULL, NULL);
INSERT INTO public.latencies VALUES (1798279800, 'samples', 'first_token', false, -116, 1);
INSERT INTO public.latencies VALUES (1798279800, 'samples', 'first_token', true, -81, 1);
INSERT INTO public.latencies VALUES (1798279800, 'samples', 'per_token', false, -233, 1);
INSERT INTO public.models VALUES ('attached', 512, '\x7b22706175736564223a747275652c22736c61636b223a302e312c226d696e5f7368617265223a302e322c226d61785f776169745f73223a36302e302c226d61785f717565756564223a392c22676174655f636c6f7365223a302e382c22676174655f6f70656e223a302e347d', 0, 1798280086.447034, NULL, '\x7b227461736b223a22726572616e6b222c22766973696f6e223a747275652c22726561736f6e696e67223a747275652c22746f6f6c73223a66616c73652c226b6e6f776e223a66616c73657d');
INSERT INTO public.models VALUES ('r', 8192, '\x7b7d', 20, 1798280086.444838, NULL, '\x7b227461736b223a22726572616e6b222c22766973696f6e223a66616c73652c22726561736f6e696e67223a66616c73652c22746f6f6c73223a747275652c226b6e6f776e223a747275657d');
INSERT INTO public.models VALUES ('e', 8192, '\x7b7d', 40, 1798280086.443638, NULL, '\x7b227461736b223a22656d626564222c22766973696f6e223a66616c73652c22726561736f6e696e67223a66616c73652c22746f6f6c73223a747275652c226b6e6f776e223a747275657d');
INSERT INTO public.models VALUES ('m', 8192, '\x7b7d', 118, 1798280086.330217, '\x7b22696e707574223a332e302c226361636865645f696e707574223a312e302c226f7574707574223a31352e302c227175657565645f646973636f756e74223a302e32357d', '\x7b227461736b223a2267656e6572617465222c22766973696f6e223a747275652c22726561736f6e696e67223a747275652c22746f6f6c73223a747275652c226b6e6f776e223a747275657d');
INSERT INTO public.models VALUES ('samples', 8192, '\x7b7d', 8, 1798280086.446053, NULL, '\x7b227461736b223a2267656e6572617465222c22766973696f6e223a66616c73652c22726561736f6e696e67223a66616c73652c22746f6f6c73223a747275652c226b6e6f776e223a747275657d');
INSERT INTO public.payloads VALUES (1, 0, '\x72c3a90066', '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a226f6e652074776f227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a322c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a317d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (1, 1, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a223c7468696e6b3e4c6f6f6b2069742075702e3c2f7468696e6b3e3c746f6f6c5f63616c6c3e7b5c226e616d655c223a205c22776561746865725c222c205c22617267756d656e74735c223a207b5c22636974795c223a205c224f736c6f5c227d7d3c2f746f6f6c5f63616c6c3e227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a7b226f666665726564223a5b7b226e616d65223a2277656174686572222c226465736372697074696f6e223a22546865207765617468657220696e206120636974792e222c22706172616d6574657273223a7b2274797065223a226f626a656374227d7d5d2c227265717569726564223a66616c73652c226e616d6564223a6e756c6c2c22706172616c6c656c223a747275657d2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (1, 2, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a227b5c22615c223a20317d227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a7b2274797065223a226f626a656374227d2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (1, 3, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22612070696374757265227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b7b2275726c223a22646174613a696d6167652f706e673b6261736536342c6956424f5277304b47676f414141414e53556845556741414141514141414145434149414141416d6b776b704141414149556c45515652346e46584a735130414d4179414d4f6a2f50354d7071734a6d595955436c504637484c53764269556b43663969544c6f6e4141414141456c46546b5375516d4343222c226d657373616765223a302c226f6666736574223a392c226c6f775f64657461696c223a747275657d5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (1, 4, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22216661696c227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (2, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22216661696c227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (3, 0, NULL, '\x047b227465787473223a5b22612070656172222c2261207269766572225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a22636c73222c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22227d');
INSERT INTO public.payloads VALUES (3, 1, NULL, '\x047b227465787473223a5b2261225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a22636c73222c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22726573706f6e7365227d');
INSERT INTO public.payloads VALUES (4, 0, NULL, '\x047b227465787473223a5b2261222c227269766572225d2c227175657279223a227761746572222c22706f6f6c696e67223a6e756c6c2c227472756e63617465223a66616c73652c22746f705f6b223a312c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22726573706f6e7365227d');
INSERT INTO public.payloads VALUES (5, 0, '\x6c696e652d30', '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22612063686174227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (5, 1, '\x6c696e652d31', '\x0383a46b696e64af696e76616c69645f72657175657374a76d657373616765d935606e60206d75737420626520612077686f6c65206e756d6265722066726f6d203120746f2031362c2062757420697420697320302ea5706172616da16e');
INSERT INTO public.payloads VALUES (6, 0, '\x6c696e652d30', '\x047b227465787473223a5b22612070656172225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a6e756c6c2c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22626173653634227d');
INSERT INTO public.payloads VALUES (8, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2273797374656d222c22636f6e74656e74223a2242652062726965662e227d2c7b22726f6c65223a2275736572222c22636f6e74656e74223a223c7468696e6b3e4c6f6f6b2069742075702e3c2f7468696e6b3e3c746f6f6c5f63616c6c3e7b5c226e616d655c223a205c22776561746865725c222c205c22617267756d656e74735c223a207b5c22636974795c223a205c224f736c6f5c227d7d3c2f746f6f6c5f63616c6c3e227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e352c22746f705f70223a302e392c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a7b226f666665726564223a5b7b226e616d65223a2277656174686572222c226465736372697074696f6e223a22546865207765617468657220696e206120636974792e222c22706172616d6574657273223a7b2274797065223a226f626a656374227d7d5d2c227265717569726564223a66616c73652c226e616d6564223a6e756c6c2c22706172616c6c656c223a747275657d2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (9, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a226f6e652074776f207468726565227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a312c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (10, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22216661696c227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (11, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2221626c6f636b227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (13, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22646f6e65206265666f7265207468652063616e63656c227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (13, 1, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2221626c6f636b227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (12, 0, '\x6c696e652d30', '\x017b226d65737361676573223a6e756c6c2c2274657874223a2221626c6f636b222c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (14, 0, '\x6c696e652d30', '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2261227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (14, 1, '\x6c696e652d31', '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2221626c6f636b227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (21, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2271756575656420726573706f6e7365227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (15, 0, '\x63686174', '\x017b226d65737361676573223a5b7b22726f6c65223a2273797374656d222c22636f6e74656e74223a2242652062726965662e5c7530303030227d2c7b22726f6c65223a2275736572222c22636f6e74656e74223a225768617420697320c3a93f222c226e616d65223a2261227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e372c22746f705f70223a302e392c22746f705f6b223a34302c2270726573656e63655f70656e616c7479223a302e312c226672657175656e63795f70656e616c7479223a302e322c2272657065746974696f6e5f70656e616c7479223a312e332c226c6f6769745f62696173223a7b223530223a2d3130302e307d2c2273656564223a393232333337323033363835343737353830382c226e223a322c226d61785f746f6b656e73223a352c2273746f70223a5b22454e44222c225c6e5c6e225d2c2269676e6f72655f656f73223a747275652c226c6f6770726f6273223a317d2c22746f6f6c73223a7b226f666665726564223a5b7b226e616d65223a2277656174686572222c226465736372697074696f6e223a22546865207765617468657220696e206120636974792e222c22706172616d6574657273223a7b2274797065223a226f626a656374227d7d5d2c227265717569726564223a747275652c226e616d6564223a2277656174686572222c22706172616c6c656c223a66616c73657d2c22736368656d61223a7b2274797065223a22696e7465676572222c226d6178696d756d223a313135323932313530343630363834363937367d2c22696d61676573223a5b7b2275726c223a22646174613a696d6167652f706e673b6261736536342c41414141222c226d657373616765223a312c226f6666736574223a382c226c6f775f64657461696c223a747275657d5d2c2274656d706c6174655f6b7761726773223a7b22656e61626c655f7468696e6b696e67223a66616c73657d7d');
INSERT INTO public.payloads VALUES (15, 1, '\x74657874', '\x017b226d65737361676573223a6e756c6c2c2274657874223a224f6e63652075706f6e20612074696d65222c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (16, 0, '\x656d626564', '\x047b227465787473223a5b22612070656172225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a6e756c6c2c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22227d');
INSERT INTO public.payloads VALUES (16, 1, '\x726572616e6b', '\x047b227465787473223a5b22612070656172222c22612077696465207269766572225d2c227175657279223a227761746572222c22706f6f6c696e67223a22636c73222c227472756e63617465223a747275652c22746f705f6b223a312c2264696d656e73696f6e73223a322c22666f726d223a2278227d');
INSERT INTO public.payloads VALUES (17, 0, '\x63686174', '\x017b226d65737361676573223a5b7b22726f6c65223a2273797374656d222c22636f6e74656e74223a2242652062726965662e5c7530303030227d2c7b22726f6c65223a2275736572222c22636f6e74656e74223a225768617420697320c3a93f222c226e616d65223a2261227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e372c22746f705f70223a302e392c22746f705f6b223a34302c2270726573656e63655f70656e616c7479223a302e312c226672657175656e63795f70656e616c7479223a302e322c2272657065746974696f6e5f70656e616c7479223a312e332c226c6f6769745f62696173223a7b223530223a2d3130302e307d2c2273656564223a393232333337323033363835343737353830382c226e223a322c226d61785f746f6b656e73223a352c2273746f70223a5b22454e44222c225c6e5c6e225d2c2269676e6f72655f656f73223a747275652c226c6f6770726f6273223a317d2c22746f6f6c73223a7b226f666665726564223a5b7b226e616d65223a2277656174686572222c226465736372697074696f6e223a22546865207765617468657220696e206120636974792e222c22706172616d6574657273223a7b2274797065223a226f626a656374227d7d5d2c227265717569726564223a747275652c226e616d6564223a2277656174686572222c22706172616c6c656c223a66616c73657d2c22736368656d61223a7b2274797065223a22696e7465676572222c226d6178696d756d223a313135323932313530343630363834363937367d2c22696d61676573223a5b7b2275726c223a22646174613a696d6167652f706e673b6261736536342c41414141222c226d657373616765223a312c226f6666736574223a382c226c6f775f64657461696c223a747275657d5d2c2274656d706c6174655f6b7761726773223a7b22656e61626c655f7468696e6b696e67223a66616c73657d7d');
INSERT INTO public.payloads VALUES (17, 1, '\x74657874', '\x017b226d65737361676573223a6e756c6c2c2274657874223a224f6e63652075706f6e20612074696d65222c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (17, 2, '\x746f6b656e20696473', '\x017b226d65737361676573223a6e756c6c2c2274657874223a6e756c6c2c22746f6b656e5f696473223a5b312c322c335d2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (17, 3, '\x726572616e6b', '\x047b227465787473223a5b22612070656172222c22612077696465207269766572225d2c227175657279223a227761746572222c22706f6f6c696e67223a22636c73222c227472756e63617465223a747275652c22746f705f6b223a312c2264696d656e73696f6e73223a322c22666f726d223a2278227d');
INSERT INTO public.payloads VALUES (17, 4, '\x656d626564', '\x047b227465787473223a5b22612070656172225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a6e756c6c2c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22227d');
INSERT INTO public.payloads VALUES (17, 5, '\x72656675736564', '\x0383a46b696e64b7636f6e746578745f6c656e6774685f6578636565646564a76d657373616765b75468652070726f6d707420697320746f6f206c6f6e672ea5706172616da86d65737361676573');
INSERT INTO public.payloads VALUES (18, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22717565756564227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (18, 1, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a22216661696c227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (19, 0, NULL, '\x047b227465787473223a5b227175657565642074657874225d2c227175657279223a6e756c6c2c22706f6f6c696e67223a6e756c6c2c227472756e63617465223a66616c73652c22746f705f6b223a6e756c6c2c2264696d656e73696f6e73223a6e756c6c2c22666f726d223a22227d');
INSERT INTO public.payloads VALUES (20, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2266726f6d20626f62227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (22, 0, '\x6c696e652d30', '\x017b226d65737361676573223a6e756c6c2c2274657874223a6e756c6c2c22746f6b656e5f696473223a5b342c355d2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a317d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (25, 0, NULL, '\x017b226d65737361676573223a6e756c6c2c2274657874223a224f6e63652075706f6e20612074696d65222c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a312e302c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.payloads VALUES (24, 0, NULL, '\x017b226d65737361676573223a5b7b22726f6c65223a2275736572222c22636f6e74656e74223a2264656c65746564227d5d2c2274657874223a6e756c6c2c22746f6b656e5f696473223a6e756c6c2c2273616d706c696e67223a7b2274656d7065726174757265223a302e362c22746f705f70223a312e302c22746f705f6b223a6e756c6c2c2270726573656e63655f70656e616c7479223a302e302c226672657175656e63795f70656e616c7479223a302e302c2272657065746974696f6e5f70656e616c7479223a312e302c226c6f6769745f62696173223a7b7d2c2273656564223a6e756c6c2c226e223a312c226d61785f746f6b656e73223a6e756c6c2c2273746f70223a5b5d2c2269676e6f72655f656f73223a66616c73652c226c6f6770726f6273223a6e756c6c7d2c22746f6f6c73223a6e756c6c2c22736368656d61223a6e756c6c2c22696d61676573223a5b5d2c2274656d706c6174655f6b7761726773223a6e756c6c7d');
INSERT INTO public.ranges VALUES (16, 'samples', '6f73da9168b4491e81709e53238b939a', 17, 3, 6, 8);
INSERT INTO public.ranges VALUES (18, 'm', '6f73da9168b4491e81709e53238b939a', 18, 0, 2, 118);
INSERT INTO public.ranges VALUES (19, 'e', '6f73da9168b4491e81709e53238b939a', 19, 0, 1, 40);
INSERT INTO public.ranges VALUES (20, 'm', '1c10e770c94a489da83060a7c238a75b', 20, 0, 1, 118);
INSERT INTO public.ranges VALUES (21, 'm', '6f73da9168b4491e81709e53238b939a', 21, 0, 1, 118);
INSERT INTO public.ranges VALUES (22, 'm', '6f73da9168b4491e81709e53238b939a', 22, 0, 1, 118);
INSERT INTO public.results VALUES (1, 0, 1, '\x0282a763686f696365739286a474657874a76f6e652074776fad66696e6973685f726561736f6ea473746f70a86c6f6770726f62739283a5746f6b656ea36f6e65a76c6f6770726f62cbbfe0000000000000a3746f709192a36f6e65cbbfe000000000000083a5746f6b656ea42074776fa76c6f6770726f62cbbfe0000000000000a3746f709192a42074776fcbbfe0000000000000a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c286a474657874a76f6e652074776fad66696e6973685f726561736f6ea473746f70a86c6f6770726f62739283a5746f6b656ea36f6e65a76c6f6770726f62cbbfe0000000000000a3746f709192a36f6e65cbbfe000000000000083a5746f6b656ea42074776fa76c6f6770726f62cbbfe0000000000000a3746f709192a42074776fcbbfe0000000000000a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7304', NULL);
INSERT INTO public.results VALUES (1, 1, 2, '\x0282a763686f696365739186a474657874a0ad66696e6973685f726561736f6eaa746f6f6c5f63616c6c73a86c6f6770726f627390a9726561736f6e696e67ab4c6f6f6b2069742075702ea563616c6c739184a5696e64657800a26964bd63616c6c5f626662313233373862313462343066363962316236316664a46e616d65a777656174686572a9617267756d656e7473b07b2263697479223a20224f736c6f227daa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7307ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7307', NULL);
INSERT INTO public.results VALUES (1, 2, 3, '\x0282a763686f696365739186a474657874a87b2261223a20317dad66696e6973685f726561736f6ea473746f70a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c3a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7302', NULL);
INSERT INTO public.results VALUES (1, 3, 4, '\x0282a763686f696365739186a474657874a9612070696374757265ad66696e6973685f726561736f6ea473746f70a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7302', NULL);
INSERT INTO public.results VALUES (1, 4, 5, '\x0383a46b696e64a8696e7465726e616ca76d657373616765bf54686520736372697074206661696c6564207468697320726571756573742ea5706172616dc0', true);
INSERT INTO public.results VALUES (2, 0, 1, '\x0383a46b696e64a8696e7465726e616ca76d657373616765bf54686520736372697074206661696c6564207468697320726571756573742ea5706172616dc0', true);
INSERT INTO public.results VALUES (3, 0, 1, '\x0585a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7300a7766563746f727392c4080000c0400000003fc4080000e0400000003fa673636f72657390a7706f6f6c696e67a3636c73a4666f726da0', NULL);
INSERT INTO public.results VALUES (3, 1, 2, '\x0585a5757361676583ad70726f6d70745f746f6b656e7301ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7300a7766563746f727391c4080000803f0000003fa673636f72657390a7706f6f6c696e67a3636c73a4666f726da8726573706f6e7365', NULL);
INSERT INTO public.results VALUES (4, 0, 1, '\x0585a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7300a7766563746f727390a673636f726573919201cb4014000000000000a7706f6f6c696e67c0a4666f726da0', NULL);
INSERT INTO public.results VALUES (5, 1, 1, '\x0383a46b696e64af696e76616c69645f72657175657374a76d657373616765d935606e60206d75737420626520612077686f6c65206e756d6265722066726f6d203120746f2031362c2062757420697420697320302ea5706172616da16e', true);
INSERT INTO public.results VALUES (5, 0, 2, '\x0282a763686f696365739186a474657874a6612063686174ad66696e6973685f726561736f6ea473746f70a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7302ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7302', NULL);
INSERT INTO public.results VALUES (6, 0, 1, '\x0585a5757361676583ad70726f6d70745f746f6b656e7301ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7300a7766563746f727391c4080000c0400000003fa673636f72657390a7706f6f6c696e67a46d65616ea4666f726da6626173653634', NULL);
INSERT INTO public.results VALUES (8, 0, 1, '\x0282a763686f696365739186a474657874a0ad66696e6973685f726561736f6eaa746f6f6c5f63616c6c73a86c6f6770726f627390a9726561736f6e696e67ab4c6f6f6b2069742075702ea563616c6c739184a5696e64657800a26964bd63616c6c5f346133326332623764396638343733323839313334356133a46e616d65a777656174686572a9617267756d656e7473b07b2263697479223a20224f736c6f227daa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7307ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7307', NULL);
INSERT INTO public.results VALUES (9, 0, 1, '\x0282a763686f696365739186a474657874a36f6e65ad66696e6973685f726561736f6ea66c656e677468a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7303ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7301', NULL);
INSERT INTO public.results VALUES (10, 0, 1, '\x0383a46b696e64a8696e7465726e616ca76d657373616765bf54686520736372697074206661696c6564207468697320726571756573742ea5706172616dc0', true);
INSERT INTO public.results VALUES (13, 0, 1, '\x0282a763686f696365739186a474657874b6646f6e65206265666f7265207468652063616e63656cad66696e6973685f726561736f6ea473746f70a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7304ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7304', NULL);
INSERT INTO public.results VALUES (14, 0, 1, '\x0282a763686f696365739186a474657874a161ad66696e6973685f726561736f6ea473746f70a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7301ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7301', NULL);
INSERT INTO public.results VALUES (15, 0, 1, '\x0282a763686f696365739286a474657874a3c3a900ad66696e6973685f726561736f6eaa746f6f6c5f63616c6c73a86c6f6770726f62739183a5746f6b656ea2c3a9a76c6f6770726f62cbbfd0000000000000a3746f709292a2c3a9cbbfd000000000000092a165cbfff0000000000000a9726561736f6e696e67ab4c6f6f6b2069742075702ea563616c6c739184a5696e64657801a26964a663616c6c5f31a46e616d65a777656174686572a9617267756d656e7473b07b2263697479223a20224f736c6f227daa73747275637475726564c386a474657874a3637574ad66696e6973685f726561736f6ea66c656e677468a86c6f6770726f627390a9726561736f6e696e67a0a563616c6c7390aa73747275637475726564c2a5757361676583ad70726f6d70745f746f6b656e7328ad6361636865645f746f6b656e7320b1636f6d706c6574696f6e5f746f6b656e7307', NULL);
INSERT INTO public.results VALUES (15, 1, 2, '\x0383a46b696e64b7636f6e746578745f6c656e6774685f6578636565646564a76d657373616765b75468652070726f6d707420697320746f6f206c6f6e672ea5706172616da86d65737361676573', true);
INSERT INTO public.results VALUES (16, 0, 1, '\x0585a5757361676583ad70726f6d70745f746f6b656e7328ad6361636865645f746f6b656e7320b1636f6d706c6574696f6e5f746f6b656e7307a7766563746f727391c4080000c03f000000c0a673636f72657390a7706f6f6c696e67a3636c73a4666f726da6626173653634', NULL);
INSERT INTO public.results VALUES (16, 1, 2, '\x0585a5757361676583ad70726f6d70745f746f6b656e7300ad6361636865645f746f6b656e7300b1636f6d706c6574696f6e5f746f6b656e7300a7766563746f727390a673636f726573929201cb3fe80000000000009200cb3fe0000000000000a7706f6f6c696e67c0a4666f726da0', NULL);
INSERT INTO public.sessions VALUES ('\xa1f292a7dd45b61622e476bce4c093f31b46c039d857329a0badb225d4e11b43', '\x37ad48f6764c66f3e06c07ac0cfa55d5e282c98c39804baa94644de7324ef84e', 1798323286.599663);
INSERT INTO public.task_loops VALUES ('host/27224', 1798280116.907178);
INSERT INTO public.usage VALUES ('6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'r', 'batch', '2026-12-26', 1, 2, 0, 0, 0, 0);
INSERT INTO public.usage VALUES ('6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'e', 'batch', '2026-12-26', 3, 4, 0, 0, 0, 0);
INSERT INTO public.usage VALUES ('6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'batch', '2026-12-26', 9, 30, 0, 30, 9, 405000);
INSERT INTO public.usage VALUES ('1c10e770c94a489da83060a7c238a75b', 'key_36d7221993f49aa42b9bf4eb', 'm', 'flex', '2026-12-26', 1, 2, 0, 2, 1, 27000);
INSERT INTO public.usage VALUES ('6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'm', 'sync', '2026-12-26', 1, 3, 0, 3, 1, 54000);
INSERT INTO public.usage VALUES ('6f73da9168b4491e81709e53238b939a', 'key_f41a42a8fe1ae33efc6a0f08', 'samples', 'batch', '2026-12-26', 3, 80, 64, 14, 0, 0);
INSERT INTO public.workers VALUES ('killed/0', 'b63f5e7d385847469e8bd21840f8c4e4', 'samples', 'http://127.0.0.1:46805', 'cuda', 'GPU-0', 30, 1798280119.812266, 8, false, false, '\x7b226465766963655f6c6162656c223a224750552030222c226465766963655f70726f64756374223a224e56494449412048313030222c226d656d6f72795f75736564223a313030302c226d656d6f72795f746f74616c223a383030302c226b765f746f6b656e73223a343039362c226b765f696e5f757365223a36342c2263616368655f6869745f72617465223a302e352c226f7468657273223a302e3132352c2273796e635f7265717565737473223a322c22666c65785f7265717565737473223a332c2273796e635f7368617265223a302e32352c22737475636b223a747275652c22736d5f6163746976697479223a302e37352c22756e726561636861626c65223a747275657d');
SELECT pg_catalog.setval('public.admin_actions_id_seq', 7, true);
SELECT pg_catalog.setval('public.batches_id_seq', 26, true);
SELECT pg_catalog.setval('public.deliveries_id_seq', 61, true);
SELECT pg_catalog.setval('public.events_id_seq', 49, true);
SELECT pg_catalog.setval('public.files_id_seq', 22, true);
SELECT pg_catalog.setval('public.ranges_id_seq', 23, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.account_turns
    ADD CONSTRAINT pk_account_turns PRIMARY KEY (model, account);
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT pk_accounts PRIMARY KEY (id);
ALTER TABLE ONLY public.activity
    ADD CONSTRAINT pk_activity PRIMARY KEY (device, at, worker);
ALTER TABLE ONLY public.admin_actions
    ADD CONSTRAINT pk_admin_actions PRIMARY KEY (id);
ALTER TABLE ONLY public.aliases
    ADD CONSTRAINT pk_aliases PRIMARY KEY (name);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT pk_api_keys PRIMARY KEY (id);
ALTER TABLE ONLY public.attempts
    ADD CONSTRAINT pk_attempts PRIMARY KEY (delivery, token);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT pk_batches PRIMARY KEY (id);
ALTER TABLE ONLY public.deliveries
    ADD CONSTRAINT pk_deliveries PRIMARY KEY (id);
ALTER TABLE ONLY public.endpoints
    ADD CONSTRAINT pk_endpoints PRIMARY KEY (id);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT pk_events PRIMARY KEY (id);
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT pk_file_chunks PRIMARY KEY (file, number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT pk_files PRIMARY KEY (id);
ALTER TABLE ONLY public.internal_secrets
    ADD CONSTRAINT pk_internal_secrets PRIMARY KEY (name);
ALTER TABLE ONLY public.items
    ADD CONSTRAINT pk_items PRIMARY KEY (batch, "position");
ALTER TABLE ONLY public.latencies
    ADD CONSTRAINT pk_latencies PRIMARY KEY (model, measure, beside_queue, bin, at);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT pk_models PRIMARY KEY (name);
ALTER TABLE ONLY public.payloads
    ADD CONSTRAINT pk_payloads PRIMARY KEY (batch, number);
ALTER TABLE ONLY public.ranges
    ADD CONSTRAINT pk_ranges PRIMARY KEY (id);
ALTER TABLE ONLY public.results
    ADD CONSTRAINT pk_results PRIMARY KEY (batch, number);
ALTER TABLE ONLY public.sessions
    ADD CONSTRAINT pk_sessions PRIMARY KEY (digest);
ALTER TABLE ONLY public.task_loops
    ADD CONSTRAINT pk_task_loops PRIMARY KEY (name);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT pk_usage PRIMARY KEY (account, key_id, model, tier, day);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT pk_workers PRIMARY KEY (name);
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT uq_accounts_name UNIQUE (name);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT uq_api_keys_digest UNIQUE (digest);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT uq_batches_account_idempotency_key UNIQUE (account, idempotency_key);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT uq_batches_public_id UNIQUE (public_id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT uq_files_public_id UNIQUE (public_id);
ALTER TABLE ONLY public.results
    ADD CONSTRAINT uq_results_batch_sequence UNIQUE (batch, sequence);
CREATE INDEX ix_activity_at ON public.activity USING btree (at);
CREATE INDEX ix_batches_account_id ON public.batches USING btree (account, id);
CREATE INDEX ix_batches_ended_at_model ON public.batches USING btree (ended_at, model);
CREATE INDEX ix_batches_staging ON public.batches USING btree (staged_at) WHERE (staged_at IS NOT NULL);
CREATE INDEX ix_deliveries_due ON public.deliveries USING btree (due_at, receiver) WHERE (due_at IS NOT NULL);
CREATE INDEX ix_deliveries_event ON public.deliveries USING btree (event);
CREATE INDEX ix_deliveries_offered ON public.deliveries USING btree (offered_at, receiver) WHERE (offered_at IS NOT NULL);
CREATE INDEX ix_deliveries_state ON public.deliveries USING btree (state);
CREATE INDEX ix_endpoints_account ON public.endpoints USING btree (account);
CREATE INDEX ix_events_batch ON public.events USING btree (batch);
CREATE INDEX ix_files_account_id ON public.files USING btree (account, id);
CREATE INDEX ix_files_expiring ON public.files USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX ix_files_of_batch ON public.files USING btree (batch) WHERE (batch IS NOT NULL);
CREATE INDEX ix_items_leased ON public.items USING btree (worker) WHERE (worker IS NOT NULL);
CREATE INDEX ix_ranges_batch ON public.ranges USING btree (batch);
CREATE INDEX ix_ranges_model_account_turn_id ON public.ranges USING btree (model, account, turn, id);
CREATE INDEX ix_ranges_model_id ON public.ranges USING btree (model, id);
CREATE INDEX ix_results_failed ON public.results USING btree (failed, batch, number) WHERE (failed IS NOT NULL);
ALTER TABLE ONLY public.aliases
    ADD CONSTRAINT fk_aliases_model FOREIGN KEY (model) REFERENCES public.models(name);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT fk_api_keys_account FOREIGN KEY (account) REFERENCES public.accounts(id);
ALTER TABLE ONLY public.attempts
    ADD CONSTRAINT fk_attempts_delivery FOREIGN KEY (delivery) REFERENCES public.deliveries(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT fk_batches_account FOREIGN KEY (account) REFERENCES public.accounts(id);
ALTER TABLE ONLY public.deliveries
    ADD CONSTRAINT fk_deliveries_event FOREIGN KEY (event) REFERENCES public.events(id);
ALTER TABLE ONLY public.endpoints
    ADD CONSTRAINT fk_endpoints_account FOREIGN KEY (account) REFERENCES public.accounts(id);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT fk_events_batch FOREIGN KEY (batch) REFERENCES public.batches(id);
ALTER TABLE ONLY public.ranges
    ADD CONSTRAINT fk_ranges_batch FOREIGN KEY (batch) REFERENCES public.batches(id);
