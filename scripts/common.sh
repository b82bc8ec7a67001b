# shellcheck shell=bash
# Shared by the scripts: installs what is missing, and finds the servers.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

need_packages() {
  local package missing=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  echo "Installing with apt-get: ${missing[*]}" >&2
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# All but the first two are for librdkafka.
need_compilers() {
  need_packages gcc libc6-dev g++ make pkg-config libssl-dev zlib1g-dev
}

# Other projects' libraries, which read what rowcast sends.
need_python_libraries() {
  export ROWCAST_TEST_PYTHON=$PWD/target/python/bin
  cmp -s tests/python/requirements.txt target/python/requirements.txt && return
  need_packages python3-venv
  python3 -m venv target/python
  target/python/bin/pip install --quiet --disable-pip-version-check -r tests/python/requirements.txt
  cp tests/python/requirements.txt target/python/
}

need_node_libraries() {
  command -v npm >/dev/null || { echo "The tests need Node.js 26 on the PATH" >&2; exit 1; }
  local folder
  for folder in examples/consumers tests/browser; do
    [ "$folder/node_modules" -nt "$folder/package-lock.json" ] ||
      npm ci --engine-strict --loglevel error --no-audit --no-fund --prefix "$folder" >&2
  done
}

need_test_tools() {
  need_packages openssl systemd pgbouncer kcat libfaketime
  command -v chromedriver >/dev/null || need_packages chromium chromium-driver
  need_python_libraries
  need_node_libraries
  install_peer
  # Newer releases have promtool in a package of its own.
  command -v promtool >/dev/null || need_packages "$(apt-cache show promtool 2>/dev/null | grep -q ^Version && echo promtool || echo prometheus)"
}

# Takes --postgres DIR, --rabbitmq DIR and --newest from the arguments, leaves the others in `rest`, and
# exports where the servers' programs are. By default they are the distribution's.
choose_servers() {
  rest=()
  while [ $# -gt 0 ]; do
    case $1 in
      --postgres) ROWCAST_TEST_POSTGRES=${2:?--postgres needs the folder that holds initdb}; shift ;;
      --rabbitmq) ROWCAST_TEST_RABBITMQ=${2:?--rabbitmq needs the folder that holds rabbitmq-server}; shift ;;
      --newest) use_newest_servers ;;
      *) rest+=("$1") ;;
    esac
    shift
  done
  need_compilers
  if [ -z "${ROWCAST_TEST_POSTGRES:-}" ]; then
    compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || need_packages postgresql
    ROWCAST_TEST_POSTGRES=$(printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -V | tail -n 1 | xargs dirname)
  fi
  if [ -z "${ROWCAST_TEST_RABBITMQ:-}" ]; then
    need_packages rabbitmq-server
    ROWCAST_TEST_RABBITMQ=/usr/lib/rabbitmq/bin
  fi
  export ROWCAST_TEST_POSTGRES ROWCAST_TEST_RABBITMQ
}

use_newest_servers() {
  # Not under the home folder: when root runs the tests, PostgreSQL runs as nobody.
  local prefix
  prefix=/var/tmp/rowcast-servers-$(id -u)
  if [ ! -x "$prefix/bin/initdb" ]; then
    command -v micromamba >/dev/null || { echo "--newest needs micromamba on the PATH" >&2; exit 1; }
    echo "Installing PostgreSQL 18 and RabbitMQ 4.2 from conda-forge into $prefix" >&2
    micromamba create -y -q -p "$prefix" -c conda-forge postgresql=18 rabbitmq-server=4.2 >&2
  fi
  [ -O "$prefix" ] || { echo "$prefix belongs to someone else; remove it" >&2; exit 1; }
  ROWCAST_TEST_POSTGRES=$prefix/bin
  ROWCAST_TEST_RABBITMQ=$prefix/lib/rabbitmq/sbin
}

install_peer() {
  command -v javac >/dev/null || need_packages default-jdk-headless
  command -v pip >/dev/null || need_packages python3-pip
  need_packages librabbitmq-client-java
  benches/peer/debezium --install
}

# The last release, which upgrades start from and the benchmarks are compared with.
export ROWCAST_TEST_RELEASED_COMMIT=b178a52efb8f7ef1d473ff85e21b2b5716f058a4

# Exports where the last release's binary is, built with the given profile unless it is cached.
need_released() {
  local profile=$1 compiler
  compiler=$(rustc -V | cut -d ' ' -f 2)
  export ROWCAST_TEST_RELEASED=${XDG_CACHE_HOME:-$HOME/.cache}/rowcast/$ROWCAST_TEST_RELEASED_COMMIT-$compiler-$profile
  if ! git cat-file -e "$ROWCAST_TEST_RELEASED_COMMIT" 2>/dev/null; then
    echo "This clone lacks the released commit $ROWCAST_TEST_RELEASED_COMMIT. Run: git fetch --unshallow" >&2
    exit 1
  fi
  [ -x "$ROWCAST_TEST_RELEASED/rowcast" ] || build_released "$profile"
}

# It shares the checkout's dependencies, under another name so that it overwrites nothing there.
build_released() (
  echo "Building the last release into $ROWCAST_TEST_RELEASED" >&2
  target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  git archive "$ROWCAST_TEST_RELEASED_COMMIT" | tar -x -C "$work"
  cp Cargo.lock "$work"
  sed -i 's/^name = "rowcast"$/name = "rowcast-released"/' "$work"/Cargo.{toml,lock}
  printf '\n[lib]\nname = "rowcast"\n' >>"$work/Cargo.toml"
  # With an example, the dependencies get the features that they have in the tests and the benchmarks.
  echo 'fn main() {}' >"$work/examples/empty.rs"
  CARGO_INCREMENTAL=0 cargo build --all-features --quiet --profile "$1" --bins --example empty \
    --config 'profile.dev.package.rowcast-released.opt-level = 0' \
    --manifest-path "$work/Cargo.toml" --target-dir "$target"
  if [ "$1" = dev ]; then folder=debug; else folder=release; fi
  install -D "$target/$folder/rowcast-released" "$ROWCAST_TEST_RELEASED/rowcast.$$"
  mv "$ROWCAST_TEST_RELEASED"/rowcast{.$$,}
)
