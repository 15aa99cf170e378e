#!/bin/sh
# An image's build stage: `build-image.sh TARGET PINS [ARCH...]` leaves all that the image needs in /opt/gridsight.
set -eu
here=$(dirname "$0") venv=/opt/gridsight target=$1 pins=$2
shift 2

if [ "$target" != cpu ]; then
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --no-upgrade g++ python3-dev
fi
sh "$here/install.sh" --target "$target" --pins "$here/pins/$pins.txt" $venv

# -I keeps the checkout off the path, so that the machine code lands in the installed package.
if [ $# -gt 0 ]; then
  $venv/bin/python -I -m gridsight.kernels "$@"
  $venv/bin/python -I -m gridsight.kernels.plugins "$@"
fi
