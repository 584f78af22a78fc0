package redislimit

import (
	"sync"

	"github.com/redis/go-redis/v9"
)

// A ringGate keeps one connection to each shard of a go-redis Ring free for the Ring's heartbeat.
// If MaxActiveConns is less than PoolSize, a heartbeat that finds no connection counts as a
// failure. After three the Ring moves the shard's keys to other shards, where they have no usage.
type ringGate struct {
	ring *redis.Ring

	mu   sync.Mutex
	busy map[*redis.Client]int // commands in flight, by shard
}

// newRingGate returns nil, which stops no command, if client is not a Ring.
func newRingGate(client redis.UniversalClient) *ringGate {
	ring, ok := client.(*redis.Ring)
	if !ok {
		return nil
	}
	return &ringGate{ring: ring, busy: make(map[*redis.Client]int)}
}

// do calls send, which runs a command on key. It returns redis.ErrPoolExhausted instead if
// that would take the last connection of the key's shard.
func (g *ringGate) do(key string, send func() error) error {
	if g == nil {
		return send()
	}
	shard, err := g.ring.GetShardClientForKey(key)
	if err != nil {
		return err
	}
	options := shard.Options()
	if options.MaxActiveConns <= 0 || options.MaxActiveConns >= options.PoolSize {
		return send() // the heartbeat waits its turn
	}
	if !g.enter(shard, max(options.MaxActiveConns-1, 1)) {
		return redis.ErrPoolExhausted
	}
	defer g.leave(shard)
	return send()
}

// enter counts a command on shard, unless it has the most that it may.
func (g *ringGate) enter(shard *redis.Client, most int) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.busy[shard] >= most {
		return false
	}
	g.busy[shard]++
	return true
}

func (g *ringGate) leave(shard *redis.Client) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.busy[shard]--; g.busy[shard] == 0 {
		delete(g.busy, shard)
	}
}
