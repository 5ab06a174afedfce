# Any Debian-like base with Python 3.11 or newer, its venv module and libstdc++.
ARG BASE=python:3.13-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
RUN python3 -m venv /opt/spanguard
COPY pyproject.toml constraints.txt README.md ./
COPY proto_gen proto_gen
COPY service service
RUN /opt/spanguard/bin/pip install --no-cache-dir -c constraints.txt '.[postgres]'

FROM ${BASE}
RUN groupadd --gid 10001 spanguard \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin spanguard \
    && install -d -o 10001 -g 10001 /var/lib/spanguard
COPY --from=build /opt/spanguard /opt/spanguard
# The data folder is below the volume, because the hop must own it and may not own a mount.
# A listener without a host takes IPv4 and IPv6.
# Off loopback, the API and the page stay closed until SPANGUARD_ADMIN_TOKEN is set.
ENV PATH=/opt/spanguard/bin:$PATH \
    SPANGUARD_DATA_DIR=/var/lib/spanguard/data \
    SPANGUARD_GRPC_LISTEN=:4317 \
    SPANGUARD_HTTP_LISTEN=:4318 \
    SPANGUARD_ADMIN_LISTEN=:9464
USER 10001:10001
VOLUME /var/lib/spanguard
EXPOSE 4317 4318 9464
COPY deploy/healthcheck.py /opt/spanguard/healthcheck.py
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "/opt/spanguard/healthcheck.py"]
ENTRYPOINT ["spanguard"]
CMD ["serve"]
