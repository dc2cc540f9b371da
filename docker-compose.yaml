# One container that serves this checkout's Airflow on the host's loopback, for a Linux host with Docker.
#
#   docker compose up                                     Airflow at http://127.0.0.1:8080
#   docker compose exec mayfly .venv/bin/mayfly run demo
#
# This file has been validated, but never started: see docs/setup.md.
services:
  mayfly:
    image: python:3.12-bookworm
    command: make ui
    working_dir: /project
    init: true
    privileged: true  # the `local` target needs user namespaces, mounts and /dev/net/tun
    network_mode: host  # Mayfly's Airflow listens on loopback only
    stop_grace_period: 30s
    environment:
      MAYFLY_HOME: /mayfly-home
      MAYFLY_CACHE: /mayfly-cache
    volumes:
      - .:/project
      - venv:/project/.venv
      - home:/mayfly-home
      - cache:/mayfly-cache

volumes:
  venv:
  home:
  cache:
