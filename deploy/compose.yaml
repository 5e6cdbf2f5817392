# PostgreSQL, a web process and two workers. See docs/deploying.md.
name: greenroom

x-app: &app
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      CODE_VERSION: ${CODE_VERSION:-v1}
  init: true
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy

x-store: &store
  GREENROOM_STORE: postgresql://greenroom@postgres/greenroom
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: greenroom
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes:
      - runs:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, greenroom]
      interval: 2s
      retries: 30

  web:
    <<: *app
    command: [greenroom, serve, "app.py:runner", --no-worker]
    environment:
      <<: *store
      GREENROOM_API_KEYS: ${GREENROOM_API_KEYS:?Set GREENROOM_API_KEYS to 'KEY TENANT'}
    ports:
      - 127.0.0.1:8700:8700
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8700/readyz"]
      interval: 5s
      start_period: 30s

  worker:
    <<: *app
    command: [greenroom, worker, "app.py:runner"]
    environment:
      <<: *store
      GREENROOM_DRAIN: "300"
      GREENROOM_METRICS_PORT: "9700"
    # Longer than the drain, or Docker would kill tools that are still finishing.
    stop_grace_period: 330s
    # For the object store of the worker's private Ray.
    shm_size: 512mb
    deploy:
      replicas: 2

volumes:
  runs:
