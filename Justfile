# List the recipes.
default:
    @just --list

# Style, types and layering.
lint:
    ruff check .
    ruff format --check .
    mypy
    lint-imports

test *options:
    pytest {{ options }}

format:
    ruff format .
    ruff check --fix .

# Run one script of benchmarks/, such as `just bench simulator`.
bench name:
    python benchmarks/{{ name }}.py
