# `make serve` and `make test` set up what they need in .venv. docs/install.md explains the variables.
PYTHON = python3
VENV = .venv
TARGET = auto
ARGS =

ifeq ($(TARGET),cpu)
export CUDA_VISIBLE_DEVICES = -1
endif

installed = $(VENV)/installed-$(TARGET)-$(1)
pin = $(VENV)/bin/uv pip compile pyproject.toml --quiet --upgrade --no-header --no-annotate --only-binary :all: \
	--no-binary pycuda --output-file deploy/pins/$(1).txt --python-version $(2) --python-platform $(3)

.PHONY: serve test soak lint pins
.NOTPARALLEL:

serve: $(call installed,base)
	exec $(VENV)/bin/gridsight serve $(ARGS)

test: $(call installed,test)
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

soak: $(call installed,test)
	GRIDSIGHT_SOAK=1 $(VENV)/bin/python -m pytest -rP $(ARGS)

lint: $(call installed,lint)
	for check in 'ruff check' 'ruff format --check' mypy lint-imports; do $(VENV)/bin/$$check || failed=1; done; \
	exit $${failed:-0}

pins: $(call installed,test)
	$(call pin,jetpack5,3.8,aarch64-manylinux_2_31) --extra jetson
	$(call pin,jetpack6,3.10,aarch64-manylinux_2_35) --extra jetson
	$(call pin,gpu,3.12,x86_64-manylinux_2_39) --extra cuda
	$(call pin,cpu,3.11,x86_64-manylinux_2_36)

$(call installed,%): pyproject.toml deploy/install.sh
	PYTHON="$(PYTHON)" sh deploy/install.sh --editable --target $(TARGET) --with "$(filter-out base,$*)" $(VENV)
	touch $@ $(call installed,base)
