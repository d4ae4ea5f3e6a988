// Package schema holds llmd's public Cap'n Proto API, and what both ends of the
// socket must agree on. llmd.capnp documents it. Go programs will find package
// github.com/llmd/llmd/ctl/client easier to use.
package schema

// Generating needs capnp, and go install capnproto.org/go/capnp/v3/capnpc-go.
//go:generate capnp compile -ogo llmd.capnp

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"capnproto.org/go/capnp/v3"
	"capnproto.org/go/capnp/v3/rpc/transport"
)

// SocketEnv is the environment variable that names the daemon's socket.
const SocketEnv = "LLMD_SOCKET"

// SystemSocket is where the system's service listens.
const SystemSocket = "/run/llmd/llmd.sock"

// UserSocket returns where this user's daemon listens: in the user's runtime
// folder or, where there is none, as in most containers, in the cache folder.
func UserSocket() string {
	dir := os.Getenv("XDG_RUNTIME_DIR")
	if dir == "" {
		dir = filepath.Join("/run/user", strconv.Itoa(os.Getuid()))
		if _, err := os.Stat(dir); err != nil {
			if cache, err := os.UserCacheDir(); err == nil {
				dir = cache
			}
		}
	}
	return filepath.Join(dir, "llmd", "llmd.sock")
}

// Sockets returns the paths that a client tries, in order: $LLMD_SOCKET alone
// if it is set, else the user's service and then the system's.
func Sockets() []string {
	if path := os.Getenv(SocketEnv); path != "" {
		return []string{path}
	}
	return []string{UserSocket(), SystemSocket}
}

// hubAddress needs two more parts after the host, since hf.co/name is itself an org/name.
var hubAddress = regexp.MustCompile(`^(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co)/(\w[^/@]*/.*)$`)

// TrimHubHost returns org/name for hf.co/org/name or https://huggingface.co/org/name,
// which the hub's pages offer to paste. Any other name stays as it is.
func TrimHubHost(name string) string { return hubAddress.ReplaceAllString(name, "$1") }

// NewTransport carries RPC over conn. It buffers reads, and fails on a message
// above [MaxMessageBytes].
func NewTransport(conn io.ReadWriteCloser) transport.Transport {
	decoder := capnp.NewDecoder(bufio.NewReader(conn))
	decoder.MaxMessageSize = MaxMessageBytes
	return transport.New(struct {
		*capnp.Decoder
		*capnp.Encoder
		io.Closer
	}{decoder, capnp.NewEncoder(conn), conn})
}

// Get returns the number, and whether it is set.
func (s OptionalInt) Get() (int64, bool) {
	if s.Which() != OptionalInt_Which_value {
		return 0, false
	}
	return s.Value(), true
}

// Get returns the number, and whether it is set.
func (s OptionalFloat) Get() (float64, bool) {
	if s.Which() != OptionalFloat_Which_value {
		return 0, false
	}
	return s.Value(), true
}
