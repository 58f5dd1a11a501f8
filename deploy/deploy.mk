# Images and Compose; see docs/containers.md.

ENGINE ?= docker
BUILD ?= $(ENGINE) build
COMPOSE ?= $(ENGINE) compose
TAG ?= latest
IMAGES ?= loader tokenizer coordinator params trainer server full
# `make up JOB=path/to/job.toml` trains that job in place of the demo.
JOB ?=

BUILD_ARGUMENTS := BASE TORCH TORCH_WHEELS PACKAGES TORCH_PACKAGES
COMPOSE_SETTINGS := TAG SET TRAINERS SHARDS PORT
# Through the environment, so that no shell reads the values.
export JOB $(foreach name,$(BUILD_ARGUMENTS) $(COMPOSE_SETTINGS),$(if $($(name)),$(name)))

.PHONY: images up test-deploy

images:
	@set -e; for target in $(IMAGES); do \
	  name=paceline-$$target; \
	  $(BUILD) --file deploy/Dockerfile --target $$target --tag $${name%-full}:$(TAG) \
	    $(foreach name,$(BUILD_ARGUMENTS),$(if $($(name)),--build-arg "$(name)=$$$(name)")) .; \
	done

# It ends when the job does, and fails if the job has failed. The settings go into deploy/.env, beside the
# secrets of the first time, so that a later `docker compose` in that folder means the same containers.
up: images
	@set -e; umask 077; JOB_FOLDER= JOB_FILE=; \
	if [ -n "$$JOB" ]; then \
	  test -f "$$JOB" || { echo "JOB: there is no file $$JOB" >&2; exit 2; }; \
	  JOB_FOLDER="$$(CDPATH= cd "$$(dirname "$$JOB")" && pwd)" JOB_FILE="$$(basename "$$JOB")"; \
	fi; \
	export JOB_FOLDER JOB_FILE; cd deploy; \
	{ for name in PACELINE_SECRET REDIS_PASSWORD; do \
	    grep -s "^$$name=" .env || echo "$$name=$$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"; \
	  done; \
	  for name in JOB_FOLDER JOB_FILE $(COMPOSE_SETTINGS); do \
	    printf '%s="%s"\n' $$name "$$(printenv $$name | sed 's/["$$\\]/\\&/g')"; \
	  done; } > .env.new; \
	mv .env.new .env; \
	$(COMPOSE) run --rm --no-deps result link "http://127.0.0.1:$${PORT:-8080}"; \
	$(COMPOSE) up; \
	exit "$$($(COMPOSE) ps --all --format '{{.ExitCode}}' result)"

# It needs Linux, root, apt and micromamba. The tests install the rest.
test-deploy: redis
	$(BIN)/pytest tests/deploy/real $(if $(ONLY),-k '$(ONLY)')
