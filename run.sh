#!/usr/bin/env bash
# Installs classifier into .venv when needed, then:
#   ./run.sh                    trains the digits recipe
#   ./run.sh test [ARGS]        adds the test tools, and runs the tests
#   ./run.sh install-gpu        adds the CUDA libraries
#   ./run.sh install-s3         adds the client for s3://
#   ./run.sh install-mlflow     adds MLflow, for tracking.mlflow
#   ./run.sh install-ray        adds Ray, for --ray
#   ./run.sh install-dev        adds the test tools and the linters
#   ./run.sh install-tpu        swaps TensorFlow for its TPU build
#   ./run.sh install-tpu-check  adds the TPU compiler, for `check --tpu_topology`
#   ./run.sh ARGS               runs `classifier ARGS`
# It has to work in the bash 3.2 of macOS, and without GNU's tools.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

is_supported() {
  "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

find_python() {
  local candidates=(python3 python3.13 python3.12 python3.11) candidate
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if is_supported "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  echo "error: classifier needs Python 3.11, 3.12 or 3.13, but ${candidates[0]} is" \
    "$("${candidates[0]}" --version 2>/dev/null || echo 'not installed')." \
    "Install one of them, or name it: PYTHON=/path/to/python3.13 ./run.sh" >&2
  return 2
}

# The path is part of the stamp because a virtual environment does not survive a move.
stamp=$({ echo "$root"; cat "$root"/{constraints.txt,pyproject.toml,setup.py}; } | cksum)

is_installed() {
  [ -x "$venv/bin/python" ] && [ "$(cat "$venv/stamp" 2>/dev/null)" = "$stamp" ] &&
    { [ -z "$1" ] || [ -e "$venv/extras/$1" ]; }
}

is_usable_venv() {
  is_supported "$venv/bin/python" && [ "$(cat "$venv/root" 2>/dev/null)" = "$root" ]
}

# Installs classifier with the extra $1, which may be empty, and with each one from before.
install() {
  local python=$venv/bin/python extras
  is_usable_venv || python=$(find_python)
  # Jobs that start together from one checkout install once. The lock lasts while 9 is open.
  "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)' 2>/dev/null || true
  if is_installed "$1"; then return; fi
  if ! is_usable_venv; then make_venv "$python"; fi
  mkdir -p "$venv/extras"
  extras=$({ ls "$venv/extras"; echo "$1"; } | sed '/^$/d' | sort -u | paste -s -d , -)
  echo "Installing classifier${extras:+[$extras]} into $venv. This can take a few minutes."
  rm -f "$venv/stamp" # If this is cut short, the next call finishes it.
  install_packages -e "$root${extras:+[$extras]}"
  if [ -n "$1" ]; then touch "$venv/extras/$1"; fi
  if [ -e "$venv/tpu" ]; then swap_in_tpu_build; fi
  echo "$stamp" >"$venv/stamp"
}

make_venv() {
  # The Python of Ubuntu and Colab cannot put pip into a new environment, but its own pip can.
  if ! "$1" -m venv --clear "$venv" >/dev/null 2>&1; then
    "$1" -m venv --clear --without-pip "$venv"
    "$1" -m pip --python "$venv/bin/python" install --quiet pip
  fi
  echo "$root" >"$venv/root"
}

# uv is several times faster than pip. Where it fails, as behind some proxies, pip takes over.
install_packages() {
  local pip=("$venv/bin/python" -m pip) pins=(-c "$root/constraints.txt") index
  # uv does not read pip's settings, and must not go around a company's own index.
  index=${PIP_INDEX_URL:-$("${pip[@]}" config list | sed -n "s/^[a-z]*\.index-url='\(.*\)'/\1/p" | tail -n 1)}
  if ! {
    {
      "${pip[@]}" install "${pins[@]}" uv &&
        # uv would split an absolute path of the constraints at its spaces.
        (cd "$root" && env ${index:+"UV_DEFAULT_INDEX=$index"} "$venv/bin/uv" pip install \
          --python "$venv/bin/python" --compile-bytecode -c constraints.txt "$@")
    } || "${pip[@]}" install "${pins[@]}" "$@"
  } >"$venv/install.log" 2>&1; then
    tail -n 20 "$venv/install.log" >&2
    echo "error: the install failed; the whole log is $venv/install.log" >&2
    exit 1
  fi
}

# tensorflow-tpu holds the same files as tensorflow, so it cannot be an extra.
swap_in_tpu_build() {
  "$venv/bin/python" -m pip uninstall -qq -y tensorflow tensorflow-tpu
  install_packages "tensorflow-tpu==$(sed -n 's/^tensorflow==//p' "$root/constraints.txt")"
}

# The compiler is kept apart from TensorFlow, which on a TPU needs another version of libtpu.
install_tpu_check() {
  local pins
  read -ra pins <<<"$(sed -n 's/^tpu-check = //p' "$root/pyproject.toml" | tr -d '[]",')"
  if [ "$(cat "$venv/tpu-check/stamp" 2>/dev/null)" != "${pins[*]}" ]; then
    rm -rf "$venv/tpu-check" "$venv/tpu-check.partial"
    install_packages --no-deps --target "$venv/tpu-check.partial" "${pins[@]}"
    mv "$venv/tpu-check.partial" "$venv/tpu-check"
    echo "${pins[*]}" >"$venv/tpu-check/stamp"
  fi
}

require() {
  if ! is_installed "$1"; then install "$1" >&2 9<"$root/run.sh"; fi
}

case "${1:-}" in
  test | install-dev) require dev ;;
  install-gpu | install-s3 | install-mlflow | install-ray) require "${1#install-}" ;;
  *) require "" ;;
esac

# `exec`, so that signals reach the trainer.
case "${1:-}" in
  "") exec "$venv/bin/classifier" train --config digits ;;
  test) shift && cd "$root" && exec "$venv/bin/python" -m pytest -n 2 --dist worksteal "$@" ;;
  install-dev | install-gpu | install-s3 | install-mlflow | install-ray) ;;
  install-tpu) touch "$venv/tpu" && rm "$venv/stamp" && require "" ;;
  install-tpu-check) install_tpu_check ;;
  *) exec "$venv/bin/classifier" "$@" ;;
esac
