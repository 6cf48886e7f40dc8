#!/usr/bin/env bash
# Installs classifier into .venv when needed, then:
#   ./run.sh                    trains the digits recipe
#   ./run.sh test [ARGS]        runs the tests
#   ./run.sh install-gpu        adds the CUDA libraries
#   ./run.sh install-mlflow     adds MLflow, for tracking.mlflow
#   ./run.sh install-ray        adds Ray, for --ray
#   ./run.sh install-tpu        swaps TensorFlow for its TPU build
#   ./run.sh install-tpu-check  adds the TPU compiler, for `check --tpu_topology`
#   ./run.sh ARGS               runs `classifier ARGS`
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

supported() {
  "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null
}

find_python() {
  local candidates=(python3 python3.12 python3.11) candidate
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if supported "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  echo "error: classifier needs Python 3.11 or 3.12, but ${candidates[0]} is" \
    "$("${candidates[0]}" --version 2>/dev/null || echo 'not installed')." \
    "Install one of them, or name it: PYTHON=/path/to/python3.11 ./run.sh" >&2
  return 2
}

# The path is part of the stamp because a virtual environment does not survive a move.
stamp=$({ echo "$root"; cat "$root"/{constraints.txt,pyproject.toml,setup.py}; } | cksum)

installed() {
  [ -x "$venv/bin/python" ] && [ "$(cat "$venv/stamp" 2>/dev/null)" = "$stamp" ]
}

install() {
  # Jobs that start together from one checkout install once.
  if command -v flock >/dev/null; then flock 9 || true; fi
  if installed; then return; fi
  if ! supported "$venv/bin/python" || [ "$(cat "$venv/root" 2>/dev/null)" != "$root" ]; then
    python=$(find_python)
    "$python" -m venv --clear "$venv"
    echo "$root" >"$venv/root"
  fi
  echo "Installing classifier into $venv. The first time, this takes a few minutes."
  pip_install -e "$root[dev]"
  if [ -e "$venv/tpu" ]; then install_tpu; fi
  echo "$stamp" >"$venv/stamp"
}

pip_install() {
  if ! "$venv/bin/python" -m pip install -c "$root/constraints.txt" "$@" >"$venv/install.log" 2>&1
  then
    tail -n 20 "$venv/install.log" >&2
    echo "error: the install failed; the whole log is $venv/install.log" >&2
    exit 1
  fi
}

# tensorflow-tpu holds the same files as tensorflow, so it cannot be an extra.
install_tpu() {
  touch "$venv/tpu"
  rm -f "$venv/stamp" # if this is cut short, the next call finishes it
  "$venv/bin/python" -m pip uninstall -qq -y tensorflow tensorflow-tpu
  pip_install "tensorflow-tpu==$(sed -n 's/^tensorflow==//p' "$root/constraints.txt")"
  echo "$stamp" >"$venv/stamp"
}

# Apart from TensorFlow, which on a TPU needs another version of libtpu.
install_tpu_check() {
  local pins
  read -ra pins <<<"$(sed -n 's/^tpu-check = //p' "$root/pyproject.toml" | tr -d '[]",')"
  if [ "$(cat "$venv/tpu-check/stamp" 2>/dev/null)" != "${pins[*]}" ]; then
    rm -rf "$venv/tpu-check"
    pip_install --no-deps --target "$venv/tpu-check" "${pins[@]}"
    echo "${pins[*]}" >"$venv/tpu-check/stamp"
  fi
}

installed || install >&2 9<"$root/run.sh"

# `exec`, so that signals reach the trainer.
case "${1:-}" in
  "") exec "$venv/bin/classifier" train --config digits ;;
  test) shift && cd "$root" && exec "$venv/bin/python" -m pytest -n 2 --dist worksteal "$@" ;;
  install-gpu) pip_install -e "$root[dev,gpu]" ;;
  install-mlflow | install-ray) pip_install -e "$root[${1#install-}]" ;;
  install-tpu) install_tpu ;;
  install-tpu-check) install_tpu_check ;;
  *) exec "$venv/bin/classifier" "$@" ;;
esac
