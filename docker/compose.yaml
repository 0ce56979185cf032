# The router, with SGLang on GPUs.
name: rollout-router

services:
  router:
    extends: {file: services.yaml, service: router}
    environment:
      ROLLOUT_ROUTER_ENGINE: http://sglang:30000
      ROLLOUT_ROUTER_WORKERS: ${WORKERS:-1}
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    depends_on:
      sglang: {condition: service_healthy}

  sglang:
    extends: {file: services.yaml, service: sglang}

volumes:
  checkpoints:
  data:
  models:
