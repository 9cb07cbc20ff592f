# A cluster on one machine:
#   HLOD_API_KEYS=some-long-secret docker compose up                  Redis, the API and a CPU worker
#   HLOD_API_KEYS=some-long-secret docker compose --profile gpu up    and a GPU worker
name: hlod

x-hlod: &hlod
  build: {context: ., dockerfile: deploy/Dockerfile, target: cpu}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s # a little more than HLOD_DRAIN_SECONDS
  volumes: ["artifacts:/data"]
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *hlod
  environment:
    HLOD_PROBE_PORT: "8471"
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8471/readyz')"]
    start_period: 120s # a new GPU has its self-check first

services:
  redis: # It has no published port: whoever can write to it can run code on the workers.
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, everysec, --maxmemory-policy, noeviction]
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  api:
    <<: *hlod
    image: hlod:cpu
    command: [serve, --host, 0.0.0.0, --port, "8470", --redis, "redis://redis:6379", --data, /data]
    environment:
      HLOD_API_KEYS: ${HLOD_API_KEYS:?set HLOD_API_KEYS to one or more secrets, with commas between them}
    ports: ["127.0.0.1:8470:8470"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8470/readyz')"]
      start_period: 30s

  worker:
    <<: *worker
    image: hlod:cpu-worker # the API's layers, but Bake can refuse two builds of one tag
    command: [worker, --redis, "redis://redis:6379", --data, /data, --device, host]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: hlod:gpu
    build: {context: ., dockerfile: deploy/Dockerfile, target: gpu}
    command: [worker, --redis, "redis://redis:6379", --data, /data, --device, "cuda:0"]
    shm_size: 1gb # this and the locked memory are for NCCL
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  artifacts:
  redis:
