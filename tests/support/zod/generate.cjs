// Writes schemas.jsonl: what zod makes of its common types, each as the field `x` of an object.
//
//   npm install --prefix /tmp/zod --legacy-peer-deps zod@4 zod41@npm:zod@4.1 zod-to-json-schema@3
//   NODE_PATH=/tmp/zod/node_modules node tests/support/zod/generate.cjs

const fs = require("node:fs");
const path = require("node:path");
const { zodToJsonSchema } = require("zod-to-json-schema");

const pet = (z, kind, field, tag = z.literal(kind)) => z.object({ kind: tag, [field]: z.boolean() });

// The types that zod 3 and zod 4 spell alike.
const common = (z) => ({
  string: () => z.string(),
  stringBounds: () => z.string().min(2).max(9),
  stringLength: () => z.string().length(3),
  regex: () => z.string().regex(/^[A-Z]{2}-\d{3}$/),
  regexUnanchored: () => z.string().regex(/\d/),
  regexTwo: () => z.string().regex(/[a-z]/).regex(/[0-9]/).max(8),
  regexPassword: () => z.string().regex(/^(?=.*[a-z])(?=.*\d).{4,12}$/),
  regexNegative: () => z.string().regex(/^(?!admin)[a-z]{1,8}$/),
  startsWith: () => z.string().startsWith("A"),
  endsWith: () => z.string().endsWith(".txt"),
  includes: () => z.string().includes("@"),
  trim: () => z.string().trim(),
  ...Object.fromEntries(
    ["email", "url", "uuid", "emoji", "nanoid", "cuid", "cuid2", "ulid", "base64", "base64url", "jwt"]
      .concat(["date", "time", "datetime", "duration"])
      .map((name) => [name, () => z.string()[name]()]),
  ),
  datetimeOffset: () => z.string().datetime({ offset: true }),
  datetimeLocal: () => z.string().datetime({ local: true }),
  number: () => z.number(),
  numberBounds: () => z.number().min(0).max(1),
  positive: () => z.number().positive(),
  negative: () => z.number().negative(),
  cents: () => z.number().multipleOf(0.01),
  int: () => z.number().int(),
  intBounds: () => z.number().int().gt(0).lte(10),
  intStep: () => z.number().int().multipleOf(5),
  coerced: () => z.coerce.number(),
  boolean: () => z.boolean(),
  null: () => z.null(),
  any: () => z.any(),
  unknown: () => z.unknown(),
  literal: () => z.literal("yes"),
  literalNumber: () => z.literal(7),
  enum: () => z.enum(["low", "high"]),
  nativeEnum: () => z.nativeEnum({ A: 1, B: 2 }),
  optional: () => z.string().optional(),
  optionalNever: () => z.never().optional(),
  nullable: () => z.string().nullable(),
  nullish: () => z.number().nullish(),
  nullableEmail: () => z.string().email().nullable(),
  default: () => z.string().default("a"),
  catch: () => z.number().catch(0),
  described: () => z.string().describe("A name."),
  readonly: () => z.array(z.string()).readonly(),
  branded: () => z.string().brand("Id"),
  refined: () => z.string().refine((text) => text !== "a"),
  pipe: () => z.string().pipe(z.string().min(1)),
  array: () => z.array(z.number()),
  arrayBounds: () => z.array(z.boolean()).min(1).max(3),
  arrayOfObjects: () => z.array(pet(z, "cat", "purrs")).nonempty(),
  arrayOfOptional: () => z.array(z.string().optional()),
  tuple: () => z.tuple([z.string(), z.number()]),
  tupleRest: () => z.tuple([z.string()]).rest(z.boolean()),
  object: () => z.object({ a: z.string(), b: z.number().optional() }),
  emptyObject: () => z.object({}),
  strictObject: () => z.object({ a: z.boolean() }).strict(),
  looseObject: () => z.object({ a: z.boolean() }).passthrough(),
  catchall: () => z.object({ a: z.boolean() }).catchall(z.number()),
  partial: () => pet(z, "cat", "purrs").partial(),
  extended: () => pet(z, "cat", "purrs").extend({ age: z.number() }),
  keywordsAsKeys: () => z.object({ format: z.string(), enum: z.string().date(), not: z.boolean(), $ref: z.null() }),
  record: () => z.record(z.string(), z.boolean()),
  recordOfEnum: () => z.record(z.enum(["a", "b"]), z.number()),
  recordOfPattern: () => z.record(z.string().regex(/^[a-z]+$/), z.boolean()),
  recordOfShortKeys: () => z.record(z.string().min(1).max(3), z.boolean()),
  recordOfUuid: () => z.record(z.string().uuid(), z.boolean()),
  union: () => z.union([z.string(), z.number()]),
  unionOfObjects: () => z.union([z.object({ a: z.string() }), z.object({ b: z.number() })]),
  tagged: () => z.discriminatedUnion("kind", [pet(z, "cat", "purrs"), pet(z, "dog", "barks")]),
  taggedDefaults: () =>
    z.discriminatedUnion("kind", ["cat", "dog"].map((kind) => pet(z, kind, "old", z.literal(kind).default(kind)))),
  intersection: () => z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.boolean() })),
  reused: () => ((place) => z.object({ from: place, to: place.nullable() }))(z.object({ city: z.string() })),
  recursive: () => {
    const tree = z.object({ leaf: z.boolean(), children: z.lazy(() => z.array(tree).max(2)) });
    return tree;
  },
});

const onlyZod3 = (z) => ({
  set: () => z.set(z.string()),
  setOfEnum: () => z.set(z.enum(["a", "b", "c"])),
  map: () => z.map(z.string(), z.number()),
  jsDate: () => z.date(),
  bigint: () => z.bigint(),
  ip: () => z.string().ip(),
});

const onlyZod4 = (z) => ({
  ...Object.fromEntries(
    ["guid", "uuidv4", "uuidv7", "httpUrl", "hostname", "hex", "xid", "ksuid", "e164", "ipv4", "ipv6", "cidrv4"]
      .concat(["cidrv6", "int32", "uint32", "float32", "float64", "json", "stringbool", "file"])
      .map((name) => [name, () => z[name]()]),
  ),
  hash: () => z.hash("md5"),
  lowercase: () => z.string().lowercase(),
  uppercase: () => z.string().uppercase(),
  literals: () => z.literal(["a", 1, null]),
  template: () => z.templateLiteral([z.number().int(), z.enum(["px", "em"])]),
  partialRecord: () => z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  named: () => z.object({ a: z.boolean() }).meta({ id: "Named", examples: [{ a: true }], deprecated: true }),
  ...(z.xor && {
    xor: () => z.xor([z.object({ a: z.boolean() }), z.object({ b: z.boolean() })]),
    looseRecord: () => z.looseRecord(z.string().regex(/^a/), z.boolean()),
    mac: () => z.mac(),
  }),
});

const lines = new Map(); // by schema, so that each is written once
function add(label, z, types, convert) {
  for (const [name, type] of Object.entries(types)) {
    const schema = convert(z.object({ x: type() }));
    const text = JSON.stringify(schema);
    if (!lines.has(text)) lines.set(text, JSON.stringify({ name: `${label} ${name}`, schema }));
  }
}

for (const module of ["zod", "zod41"]) {
  const { z } = require(module);
  const types = { ...common(z), ...onlyZod4(z) };
  const label = `zod ${require(`${module}/package.json`).version}`;
  add(label, z, types, (type) => z.toJSONSchema(type));
  // Vercel's AI SDK and OpenAI's client ask for draft 7.
  if (module === "zod") add(`${label} draft-7 input`, z, types, (type) => z.toJSONSchema(type, { target: "draft-7", io: "input" }));
}
const { z: z3 } = require("zod/v3");
add("zod 3", z3, { ...common(z3), ...onlyZod3(z3) }, zodToJsonSchema);
fs.writeFileSync(path.join(__dirname, "schemas.jsonl"), [...lines.values(), ""].join("\n"));
