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

// shardOf returns the shard that has key, or nil if there is none. Sending the command then says why.
func (g *ringGate) shardOf(key string) *redis.Client {
	if g == nil {
		return nil
	}
	shard, _ := g.ring.GetShardClientForKey(key)
	return shard
}

// do calls send, which runs a command on shard. It returns redis.ErrPoolExhausted instead if
// that would take the shard's last connection.
func (g *ringGate) do(shard *redis.Client, send func() error) error {
	if g == nil || shard == nil {
		return send()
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
