//go:build unix

package outage

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// A fault is a running server, and a way to break and mend it.
type fault struct {
	url        string
	begin, end func()
	survivor   *server // what answers after end
	forgets    bool    // the counts from before are lost
	cause      string  // in some error that the guards are given
}

var faults = map[string]func(t *testing.T, path string) fault{
	"killed": func(t *testing.T, path string) fault {
		s := serve(t, path, "--appendonly", "yes", "--appendfsync", "no")
		return fault{url: "redis://" + s.Addr, begin: s.Stop, end: s.restart, survivor: s}
	},
	"restarted empty": func(t *testing.T, path string) fault {
		s := serve(t, path)
		return fault{url: "redis://" + s.Addr, begin: s.Stop, end: s.restart, survivor: s, forgets: true}
	},
	"paused": func(t *testing.T, path string) fault {
		s := serve(t, path)
		return fault{
			url: "redis://" + s.Addr, survivor: s, cause: "deadline exceeded",
			begin: func() { require.NoError(t, s.Process.Signal(syscall.SIGSTOP)) },
			end:   func() { require.NoError(t, s.Process.Signal(syscall.SIGCONT)) },
		}
	},
	"out of memory": func(t *testing.T, path string) fault {
		s := serve(t, path, "--maxmemory-policy", "noeviction")
		return fault{
			url: "redis://" + s.Addr, survivor: s, cause: "OOM",
			begin: func() { s.do("CONFIG SET maxmemory 1") },
			end:   func() { s.do("CONFIG SET maxmemory 0") },
		}
	},
	"failed over": failover,
}

// failover is a cluster of a primary and its replica. The test says when the
// replica takes over, and the clients are given the primary's address alone.
func failover(t *testing.T, path string) fault {
	args := []string{"--cluster-enabled", "yes", "--repl-diskless-sync-delay", "0"}
	primary, replica := serve(t, path, args...), serve(t, path, args...)
	primary.do("CLUSTER ADDSLOTSRANGE 0 16383")
	primary.do("CLUSTER MEET 127.0.0.1 " + replica.port + " " + replica.busPort)
	id := primary.ask("CLUSTER MYID")
	replica.await("CLUSTER REPLICATE "+id, "+OK")
	replica.await("INFO replication", "master_link_status:up")
	primary.await("CLUSTER INFO", "cluster_state:ok")

	// catchUp waits until the replica has all that the primary has now.
	catchUp := func() {
		written := primary.offset()
		eventually(t, "the replica has caught up", func() bool { return replica.offset() >= written })
	}
	// Clients are told of a replica only once it has reported some data.
	primary.do("SET written 1")
	catchUp()
	eventually(t, "the primary tells clients of its replica", primary.advertisesReplica)
	return fault{
		url: "redis://" + primary.Addr, survivor: replica,
		begin: func() { catchUp(); primary.Stop() },
		end:   func() { replica.do("CLUSTER FAILOVER TAKEOVER") },
	}
}
