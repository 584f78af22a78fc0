package redislimit_test

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/valkey-io/valkey-go"

	"github.com/weir/weir/contrib/redislimit"
)

type wrappedValkey struct{ valkey.Client }

func TestConstructorsRefuseATypedNilClient(t *testing.T) {
	_, err := redislimit.NewGoRedis((*redis.ClusterClient)(nil), threePerMinute())
	assert.ErrorContains(t, err, "the client is a nil *redis.ClusterClient; give one, or use Dial")
	_, err = redislimit.NewValkey((*wrappedValkey)(nil), threePerMinute())
	assert.ErrorContains(t, err, "the client is a nil *redislimit_test.wrappedValkey; give one, or use Dial")
}
