# NSQ for development:
#
#   docker compose -f docker/nsq-compose.yml up --detach --wait
#
# Services connect to 127.0.0.1:4161. nsqadmin is at http://127.0.0.1:4171.
#
# Clients reach nsqd at the one address that it broadcasts. The containers share
# a network namespace and each port keeps its number on the host, so 127.0.0.1
# is right both for programs on the host and for nsqadmin.
name: colony-nsq

x-nsq: &nsq
  image: nsqio/nsq:v1.3.0

x-health: &health
  interval: 2s
  timeout: 2s
  retries: 15

# These containers lose their network when nsqlookupd restarts, so Compose
# restarts them with it.
x-beside-nsqlookupd: &beside-nsqlookupd
  network_mode: service:nsqlookupd
  depends_on:
    nsqlookupd:
      condition: service_healthy
      restart: true

services:
  nsqlookupd:
    <<: *nsq
    command:
      - /nsqlookupd
      - --broadcast-address=127.0.0.1
      - --log-level=warn
    # The owner of the namespace publishes for all three. NSQ has no
    # authentication here, so nothing is offered beyond this machine.
    ports:
      - 127.0.0.1:4150:4150 # nsqd, TCP
      - 127.0.0.1:4151:4151 # nsqd, HTTP
      - 127.0.0.1:4160:4160 # nsqlookupd, TCP
      - 127.0.0.1:4161:4161 # nsqlookupd, HTTP
      - 127.0.0.1:4171:4171 # nsqadmin
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4161/ping"]

  nsqd:
    <<: [*nsq, *beside-nsqlookupd]
    command:
      - /nsqd
      - --broadcast-address=127.0.0.1
      - --lookupd-tcp-address=127.0.0.1:4160
      - --data-path=/data
      # The rest are the flags that docs/production.md recommends. The backlog is
      # on disk, where it survives a kill.
      - --mem-queue-size=0
      - --sync-timeout=250ms
      - --queue-scan-selection-count=1000
      - --log-level=warn
    volumes:
      - nsqd-data:/data
    # nsqd writes delayed messages and those in flight to disk as it stops.
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4151/ping"]

  nsqadmin:
    <<: [*nsq, *beside-nsqlookupd]
    command:
      - /nsqadmin
      - --lookupd-http-address=127.0.0.1:4161
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4171/ping"]

volumes:
  nsqd-data:
