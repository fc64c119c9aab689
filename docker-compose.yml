# make .env                            once, for new secrets
# docker compose up                    workers on the CPU
# docker compose --profile gpu up      one worker on each of two GPUs
name: stokehold

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # rotates

x-environment: &environment
  STOKEHOLD_REDIS_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  STOKEHOLD_WEBHOOK_SECRET:
  STOKEHOLD_LOG_LEVEL:

x-check: &check
  interval: 10s
  timeout: 10s
  start_period: 30s

x-part: &part
  <<: *service
  init: true
  depends_on:
    redis: {condition: service_healthy}
  stop_grace_period: 40s # above drain_seconds + 10

x-app: &app
  <<: *part
  build: {context: ., target: app}

x-worker: &worker
  <<: *part
  shm_size: 16gb # vLLM's processes talk through shared memory, and Docker's default is 64 MB
  environment:
    <<: *environment
    HF_TOKEN:
  volumes:
    - ./deploy:/etc/stokehold:ro # the folder: a mounted file would miss an editor's new copy
    - weights:/weights
  healthcheck:
    <<: *check
    test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9100/ready')"]
    start_period: 30m # the first start downloads the weights

x-gpu-worker: &gpu-worker
  <<: *worker
  profiles: [gpu]
  build:
    context: .
    target: worker
    args: {VLLM_IMAGE: "vllm/vllm-openai:v0.26.0"}

services:
  redis:
    <<: *service
    image: redis:8
    command: >-
      redis-server --port 6379 --dir /data --requirepass ${REDIS_PASSWORD:?run make .env}
      --appendonly yes --appendfsync always --save "" --list-max-listpack-size -5
      --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    volumes:
      - redis:/data
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      start_period: 5m # to read a long append-only file

  worker:
    <<: *worker
    profiles: ["", cpu] # the empty name means: when no profile is asked for
    build: {context: ., target: worker}
    command: worker /etc/stokehold/fleet.toml --probes 0.0.0.0:9100

  # One service for each GPU. Copy one to add a GPU: two may serve the same model.
  worker-gpu0:
    <<: *gpu-worker
    command: worker /etc/stokehold/fleet.toml --probes 0.0.0.0:9100 --model chat
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  worker-gpu1:
    <<: *gpu-worker
    command: worker /etc/stokehold/fleet.toml --probes 0.0.0.0:9100 --model mini
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  gateway:
    <<: *app
    command: gateway /etc/stokehold/fleet.toml --host 0.0.0.0 --port 8000
    environment:
      <<: *environment
      STOKEHOLD_API_KEY: ${STOKEHOLD_API_KEY:?run make .env}
    ports:
      - ${PUBLISH_GATEWAY:-127.0.0.1:8000}:8000
    volumes:
      - ./deploy:/etc/stokehold:ro
      - files:/data
    healthcheck:
      <<: *check
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]

  flower:
    <<: *app
    command: flower --host 0.0.0.0 --port 5555
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?run make .env}
    ports:
      - ${PUBLISH_FLOWER:-127.0.0.1:5555}:5555
    healthcheck:
      <<: *check
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  redis:
  weights:
  files:
