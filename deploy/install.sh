#!/bin/sh
# Installs this checkout into a virtual environment. The Makefile, the Dockerfile and CI all call it.
set -eu

usage="usage: $0 [--target auto|cpu|cuda|gpu|jetson] [--pins FILE] [--with EXTRA,...] [--editable] FOLDER"
fail() { echo "gridsight: error: $*" >&2; exit 2; }

target=auto pins='' extras='' editable=''
while [ $# -gt 1 ]; do
  case $1 in
    --target) target=$2; shift ;;
    --pins) pins=$2; shift ;;
    --with) extras=$2; shift ;;
    --editable) editable=--editable ;;
    *) fail "$usage" ;;
  esac
  shift
done
case ${1:--} in -*) fail "$usage" ;; esac
case $target in auto | cpu | cuda | gpu | jetson) ;; *) fail "there is no target '$target'; $usage" ;; esac
venv=$1
python=${PYTHON:-python3}
# An environment keeps its Python: another would be mixed with the one that it links to.
if [ -x "$venv/bin/python" ]; then python=$(readlink -f "$venv/bin/python"); fi
uv=${UV-$(command -v uv || true)} # `UV=` chooses pip
checkout=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))' || fail "Python 3.8 or later is needed; name it in PYTHON"

# The system's TensorRT and PyGObject come into view last, so that no older system package stands in for a dependency.
show_system_packages() { "$python" -m venv --without-pip --system-site-packages "$venv"; }
if grep -qs 'include-system-site-packages = true' "$venv/pyvenv.cfg"; then
  trap show_system_packages EXIT # a failed update must not break what worked
fi

# An editable install is its user's, so Python can write bytecode as it goes; any other may be read-only.
if [ -n "$uv" ]; then
  "$python" -m venv --without-pip "$venv"
  install() { "$uv" pip install --python "$venv/bin/python" --compile-bytecode ${editable:+--no-compile-bytecode} "$@"; }
else
  "$python" -m venv "$venv" || fail "no virtual environment could be made; on Debian and Ubuntu, install python3-venv"
  install() { "$venv/bin/python" -m pip install --prefer-binary ${editable:+--no-compile} "$@"; }
  install --quiet 'pip>=23' # Ubuntu 20.04's cannot read today's wheels
fi
install_with() { install ${pins:+--constraint "$pins"} $editable "$checkout${1:+[$1]}"; }

install_with "$extras"

if [ "$target" = auto ]; then
  target=$("$venv/bin/python" -I -c '
from gridsight.gpu.device import gpu_present, is_jetson
print("cpu" if not gpu_present() else "jetson" if is_jetson() else "gpu")')
fi
if [ "$target" != cpu ]; then
  PATH=${CUDA_HOME:-/usr/local/cuda}/bin:$PATH
  for tool in nvcc g++; do
    command -v $tool >/dev/null || fail "the GPU needs PyCUDA, whose build needs $tool; install the CUDA toolkit" \
      "(or set CUDA_HOME), g++ and python3-dev, or do without the GPU: make serve TARGET=cpu"
  done
  install_with "$target"
fi

case $target in cuda | jetson) show_system_packages ;; esac
echo "gridsight: installed in $venv for the target '$target'"
