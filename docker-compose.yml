# docs/fleet.md says how to start this. It has no secrets of its own: they come from the environment or from .env.
name: slackwater

x-environment: &environment
  SLACKWATER_DATABASE_URL: postgresql://slackwater@postgres:5432/slackwater
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a secret, such as the output of openssl rand -hex 24}
  SLACKWATER_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to a secret of letters and digits}@redis:6379/0
  SLACKWATER_LOG_FORMAT: json

x-slackwater: &slackwater
  build: .
  init: true
  restart: unless-stopped
  environment: *environment
  stop_grace_period: 135s # the default drain_s, and time to write results
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *slackwater
  command: [worker]
  environment: &worker-environment
    <<: *environment
    SLACKWATER_MODEL: ${SLACKWATER_MODEL:-}
    SLACKWATER_ALIAS: ${SLACKWATER_ALIAS:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - workers:/data
  healthcheck:
    test: [CMD, slackwater, health, worker]
    interval: 30s
    timeout: 20s
    start_period: 30m # a first start downloads the model

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: all
          capabilities: [gpu]

x-gpu-worker: &gpu-worker
  <<: *worker
  deploy: *gpus

x-ranks: &ranks
  SLACKWATER_TENSOR_PARALLEL: ${SLACKWATER_TENSOR_PARALLEL:-2}

x-hosts: &hosts
  <<: *ranks
  SLACKWATER_EXPERT_PARALLEL: ${SLACKWATER_EXPERT_PARALLEL:-}
  SLACKWATER_DEVICES: ${SLACKWATER_DEVICES:-0}
  SLACKWATER_NNODES: ${SLACKWATER_NNODES:-2}
  SLACKWATER_MASTER_ADDR: ${SLACKWATER_MASTER_ADDR:-}
  SLACKWATER_MASTER_PORT: ${SLACKWATER_MASTER_PORT:-}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: slackwater
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, slackwater]
      interval: 5s
      retries: 12

  # Redis holds nothing that is needed, so it saves nothing.
  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  migrate:
    <<: *slackwater
    command: [migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  gateway:
    <<: *slackwater
    command: [gateway]
    environment:
      <<: *environment
      SLACKWATER_HOST: 0.0.0.0
      SLACKWATER_PORT: "8480"
      SLACKWATER_ADMIN_KEY: ${SLACKWATER_ADMIN_KEY:?set it to a secret, such as the output of openssl rand -hex 24}
      SLACKWATER_METRICS_KEY: ${SLACKWATER_METRICS_KEY:-}
    ports:
      - ${PUBLISH:-127.0.0.1:8480}:8480
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import os, urllib.request as web; web.urlopen(f"http://127.0.0.1:{os.environ['SLACKWATER_PORT']}/health/ready")
      interval: 10s
      timeout: 10s
      start_period: 30s

  tasks:
    <<: *slackwater
    command: [tasks]
    healthcheck:
      test: [CMD, slackwater, health, tasks]
      interval: 30s
      timeout: 20s
      start_period: 30s

  worker:
    <<: *worker
    deploy:
      replicas: ${CPU_WORKERS:-1}

  worker-gpu:
    <<: *gpu-worker
    profiles: [gpu]
    environment:
      <<: *worker-environment
      SLACKWATER_DEVICES: ${SLACKWATER_DEVICES:-0}

  # Ranks use the host's shared memory (`ipc: host`), because NCCL needs more than a container's 64 MB.
  worker-tensor-parallel:
    <<: *gpu-worker
    profiles: [tensor-parallel]
    ipc: host
    environment:
      <<: [*worker-environment, *ranks]
      SLACKWATER_DEVICES: ${SLACKWATER_DEVICES:-0,1}

  worker-expert-parallel:
    <<: *gpu-worker
    profiles: [expert-parallel]
    ipc: host
    environment:
      <<: [*worker-environment, *ranks]
      SLACKWATER_DEVICES: ${SLACKWATER_DEVICES:-0,1}
      SLACKWATER_EXPERT_PARALLEL: "true"

  # Ranks on different hosts connect on ports of their own choosing, so they use the host's network. There, service
  # names do not resolve, so this worker reaches PostgreSQL by its Unix socket, and polls in place of using Redis.
  worker-multi-host:
    <<: *gpu-worker
    profiles: [multi-host]
    ipc: host
    network_mode: host
    environment:
      <<: [*hosts, *worker-environment]
      SLACKWATER_DATABASE_URL: postgresql://slackwater@/slackwater?host=/var/run/postgresql
      SLACKWATER_REDIS_URL: ""
      SLACKWATER_WORKER_HOST: ${SLACKWATER_MASTER_ADDR:-}
    volumes:
      - workers:/data
      - postgres-socket:/var/run/postgresql

  # On each other host, start this service alone, by name. It has no worker, so no database and no health check.
  ranks:
    build: .
    init: true
    restart: unless-stopped
    profiles: [ranks]
    command: [worker]
    ipc: host
    network_mode: host
    deploy: *gpus
    environment:
      <<: *hosts
      SLACKWATER_NODE_RANK: ${SLACKWATER_NODE_RANK:-1}
      SLACKWATER_MODEL: ${SLACKWATER_MODEL:-}
      SLACKWATER_LOG_FORMAT: json
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - workers:/data

  worker-prefill:
    <<: *gpu-worker
    profiles: [disaggregated]
    environment:
      <<: *worker-environment
      SLACKWATER_ROLE: prefill
      SLACKWATER_DEVICES: ${PREFILL_DEVICES:-0}

  worker-decode:
    <<: *gpu-worker
    profiles: [disaggregated]
    environment:
      <<: *worker-environment
      SLACKWATER_ROLE: decode
      SLACKWATER_DEVICES: ${DECODE_DEVICES:-1}

volumes:
  postgres:
  postgres-socket:
  workers:
