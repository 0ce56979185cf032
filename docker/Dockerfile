# docker build --file docker/Dockerfile --tag rollout-router .
FROM python:3.11-slim AS build
# `local` adds torch, for the embedded engine.
ARG EXTRAS=postgres
ARG PIP_EXTRA_INDEX_URL
COPY . /source
RUN python -m venv /opt/router \
    && /opt/router/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home router && install --directory --owner router --mode 700 /data
COPY --from=build /opt/router /opt/router
ENV PATH=/opt/router/bin:$PATH
ENV HF_HOME=/data/huggingface
ENV ROLLOUT_ROUTER_DATA_DIR=/data
# On this address the router does not start without ROLLOUT_ROUTER_ADMIN_KEY.
ENV ROLLOUT_ROUTER_HOST=0.0.0.0
ENV ROLLOUT_ROUTER_PORT=8000
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-c", "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', os.environ['ROLLOUT_ROUTER_PORT']); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["rollout-router"]
CMD ["serve"]
