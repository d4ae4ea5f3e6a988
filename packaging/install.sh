#!/usr/bin/env bash
# Installs the built programs and what goes with them under $DESTDIR$PREFIX. With --remove, takes them away.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=packaging/common.sh
source "$here/common.sh"
: "${PREFIX:=/usr/local}"
PREFIX=${PREFIX/#\~/$HOME}
[[ $PREFIX =~ ^/[[:alnum:]_./+-]*$ ]] || fail "PREFIX goes into the units, so it must be an absolute path of letters, digits and _.+- only."
root=${DESTDIR:-}${PREFIX%/}
umask 022

declare -A completions=(
	[bash]=share/bash-completion/completions/llmctl
	[zsh]=share/zsh/site-functions/_llmctl
	[fish]=share/fish/vendor_completions.d/llmctl.fish
)
[[ ${FORMAT:-} != deb ]] || completions[zsh]=share/zsh/vendor-completions/_llmctl

if [[ ${1:-} == --remove ]]; then
	cd "$root"
	rm -rf bin/{llmd,llmctl} {libexec,share,share/doc}/llmd {lib/systemd/system,share/systemd/user}/llmd.{service,socket} \
		lib/sysusers.d/llmd.conf share/man/man1/llmctl{,-*}.1* share/man/man8/llmd.8* "${completions[@]}"
	exit
fi

# put PATH writes standard input there.
put() { install -D -m 644 /dev/stdin "$root/$1"; }

# The daemon looks for its workers beside its real path.
programs=("$bin"/{llmd,llmd-cpu})
[[ $DEVICE == cpu || ! -x $bin/llmd-cuda ]] || programs+=("$bin/llmd-cuda")
rm -f "$root/libexec/llmd/llmd-cuda" # one from an earlier build would not match
install -D -t "$root/libexec/llmd" "${programs[@]}"
install -D -t "$root/bin" "$bin/llmctl"
ln -sfn ../libexec/llmd/llmd "$root/bin/llmd"

for unit in llmd.{service,socket}; do
	sed "s|@BINDIR@|${PREFIX%/}/bin|" "$here/systemd/system/$unit" | put "lib/systemd/system/$unit"
	# systemd searches this folder under /usr, /usr/local and ~/.local alike.
	sed "s|@BINDIR@|${PREFIX%/}/bin|" "$here/systemd/user/$unit" | put "share/systemd/user/$unit"
done
put lib/sysusers.d/llmd.conf <"$here/systemd/sysusers.conf"

install -D -m 644 -t "$root/share/llmd" "$here"/../schema/*.capnp "$here/../ctl/client/example/stream.py"
install -D -m 644 -t "$root/share/doc/llmd" "$here"/../docs/*.{md,svg} "$here/llmd.toml"
for shell in "${!completions[@]}"; do llmctl completion "$shell" | put "${completions[$shell]}"; done

# manual SECTION SUMMARY COMMAND... makes a page from the command's help.
manual() {
	local name=${*:3}
	"$bin/$3" "${@:4}" --help | awk -v name="${name// /-}" -v section="$1" -v summary="$2" -f "$here/manual.awk" |
		put "share/man/man$1/${name// /-}.$1"
}
manual 8 'Serve language models over a Unix socket' llmd
manual 1 'Load language models into llmd, and talk to them' llmctl
llmctl __complete '' 2>/dev/null | while IFS=$'\t' read -r verb summary; do
	[[ -z $summary || $verb == help ]] || manual 1 "$summary" llmctl "$verb"
done
echo "Installed ${programs[*]##*/} and llmctl under $root."
