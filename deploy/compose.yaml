# One job, with a container for each process. Start it with `make up`; see docs/containers.md.
name: paceline

x-container: &container
  pull_policy: never
  entrypoint: [tini, --, python, -m, paceline_launcher.compose]
  env_file: [{ path: job.env, required: false }] # For the job's own variables, such as a store's keys.
  environment: &environment
    PACELINE_REDIS_URL: redis://:${REDIS_PASSWORD:?make up writes it into deploy/.env}@redis:6379
    PACELINE_SECRET: ${PACELINE_SECRET:?make up writes it into deploy/.env}
    PACELINE_STATE: /state
    PYTHONHASHSEED: "0" # A recipe that iterates over a set must do so alike in every trainer.
  volumes:
    - ${JOB_FOLDER:-no-job}:/job:ro
    - runs:/runs
    - state:/state
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# `supervise` runs the command, fails if that ends before the job does, and exits with 0 from then on.
x-service: &service
  <<: *container
  entrypoint: [tini, --, python, -m, paceline_launcher.compose, supervise, --]
  restart: on-failure
  stop_grace_period: 330s # For a checkpoint.
  depends_on:
    prepare: { condition: service_completed_successfully }
    redis: { condition: service_started } # So it is stopped last.

services:
  # Checks the job, or writes the demo, and leaves it in /state for the others.
  prepare:
    <<: *container
    image: paceline:${TAG:-latest}
    command: [prepare, "/job/${JOB_FILE:-}", --runs=/runs, "--shards=${SHARDS:-1}", "--settings=${SET:-}"]
    environment: { <<: *environment, PACELINE_REDIS_URL: "" }

  redis:
    <<: *container
    image: paceline-coordinator:${TAG:-latest}
    entrypoint: [tini, --, python, -m, paceline_launcher.compose, supervise-redis, --]
    # The settings come on standard input, which keeps the password off the command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDIS_PASSWORD
        maxmemory-policy noeviction
        save ""
        END
    environment: { <<: *environment, REDIS_PASSWORD: "${REDIS_PASSWORD:?}" }
    healthcheck:
      test: REDISCLI_AUTH=$$REDIS_PASSWORD redis-cli ping | grep -q PONG
    restart: on-failure
    depends_on:
      prepare: { condition: service_completed_successfully }

  coordinator:
    <<: *service
    image: paceline-coordinator:${TAG:-latest}
    command: [paceline-coordinator, serve, /state/job.toml, --http=0.0.0.0:8080]
    ports: ["127.0.0.1:${PORT:-8080}:8080"]

  loader:
    <<: *service
    image: paceline-loader:${TAG:-latest}
    command: [paceline-loader, serve, /state/job.toml, --http=0.0.0.0:8080]

  tokenizer:
    <<: *service
    image: paceline-tokenizer:${TAG:-latest}
    command: [paceline-tokenizer, serve, /state/job.toml, --http=0.0.0.0:8080]

  params:
    <<: *service
    image: paceline-params:${TAG:-latest}
    command: [paceline-params, serve, /state/job.toml, --http=0.0.0.0:8080, --listen=0.0.0.0:7100]
    scale: ${SHARDS:-1}

  trainer:
    <<: *service
    image: paceline-trainer:${TAG:-latest}
    command: [paceline-trainer, serve, /state/job.toml, --http=0.0.0.0:8080, --listen=0.0.0.0:7100]
    scale: ${TRAINERS:-2}

  # Only with `docker compose up --detach server`. It outlives the job, and needs none of its secrets.
  server:
    <<: *container
    profiles: [server]
    image: paceline-server:${TAG:-latest}
    entrypoint: [tini, --]
    command: [paceline-server, serve, "/runs/${RUN:-job}", --http=0.0.0.0:8080]
    environment: { PACELINE_TOKEN: "${PACELINE_TOKEN:-}" }
    volumes: ["${JOB_FOLDER:-no-job}:/job:ro", "runs:/runs:ro"]
    ports: ["127.0.0.1:${SERVER_PORT:-8000}:8080"]
    restart: on-failure

  # Ends after the services, with the job's own exit status.
  result:
    <<: *container
    image: paceline-coordinator:${TAG:-latest}
    command: [result]
    healthcheck: { disable: true }
    depends_on:
      prepare: { condition: service_completed_successfully }

volumes:
  runs:
  state:
  no-job:
