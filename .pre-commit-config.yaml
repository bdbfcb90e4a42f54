# `make hooks` installs these. They use the tools in .venv, whose versions pyproject.toml pins.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^csrc/.*\.(h|cpp)$
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: python-layers
        name: imports between Python packages
        entry: env PYTHONPATH=src .venv/bin/lint-imports --no-cache
        language: system
        files: ^src/
        pass_filenames: false
      - id: cpp-layers
        name: includes between C++ folders
        entry: .venv/bin/python .ci/layers.py
        language: system
        files: ^csrc/
        pass_filenames: false
