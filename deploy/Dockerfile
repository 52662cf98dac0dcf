# From the top of the repository: docker build -f deploy/Dockerfile -t witness-consumer .
# BASE may be any image that has Python 3.11 or later as `python`, its venv module, and `useradd`.
ARG BASE=python:3.11-slim

FROM $BASE AS build
COPY pyproject.toml README.md /src/
COPY consumer /src/consumer
COPY docs/runbook.md /src/docs/
RUN python -m venv /opt/witness-consumer && /opt/witness-consumer/bin/pip install --no-cache-dir '/src[postgres,redis]'

FROM $BASE
RUN useradd --uid 10001 --user-group --home-dir /var/lib/witness-consumer witness-consumer \
    && install -d -m 700 -o 10001 -g 10001 /var/lib/witness-consumer
COPY --from=build /opt/witness-consumer /opt/witness-consumer
ENV PATH=/opt/witness-consumer/bin:$PATH CONSUMER_CONFIG=/etc/witness-consumer/config.toml
USER 10001:10001
WORKDIR /var/lib/witness-consumer
EXPOSE 9464
ENTRYPOINT ["consumer"]
CMD ["run"]
