# nginx, two replicas and PostgreSQL, with SGLang on GPUs. A further replica is a service here and a line in replicas.conf.
name: rollout-router

services:
  nginx:
    image: nginx:1.31-alpine
    restart: unless-stopped
    stop_grace_period: 90s
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ./replicas.conf:/etc/nginx/replicas.conf:ro
    sysctls:
      # No timeout ends the wait for a replica whose host has vanished, so these probes do.
      net.ipv4.tcp_keepalive_time: 30
      net.ipv4.tcp_keepalive_intvl: 5
    depends_on: [router-1, router-2]

  router-1: &replica
    extends: {file: services.yaml, service: router}
    environment:
      ROLLOUT_ROUTER_ENGINE: http://sglang:30000
      ROLLOUT_ROUTER_DATABASE: postgresql://router@postgres/router
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose one for the database}
    depends_on:
      postgres: {condition: service_healthy}
      sglang: {condition: service_healthy}

  router-2: *replica

  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, shared_buffers=1GB, -c, max_wal_size=8GB, -c, autovacuum_naptime=10s]
    shm_size: 1gb
    environment:
      POSTGRES_USER: router
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=router]
      interval: 2s
      start_period: 10m

  sglang:
    extends: {file: services.yaml, service: sglang}

volumes:
  checkpoints:
  data:
  models:
  postgres:
