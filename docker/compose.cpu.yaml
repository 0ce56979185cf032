# The router alone, on its embedded engine.
name: rollout-router

services:
  router:
    extends: {file: services.yaml, service: router}
    build:
      args:
        EXTRAS: local
        PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    image: rollout-router-cpu
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]

volumes:
  checkpoints:
  data:
