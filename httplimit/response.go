package httplimit

import (
	"net/http"
	"strconv"
	"time"

	"github.com/weir/weir"
)

// deny answers a request that d did not allow.
func deny(w http.ResponseWriter, d weir.Decision) {
	if d.RetryAfter < weir.Never {
		seconds := max(1, int64((d.RetryAfter+time.Second-1)/time.Second))
		w.Header().Set("Retry-After", strconv.FormatInt(seconds, 10))
	}
	refuse(w, http.StatusTooManyRequests)
}

// refuse answers with status, which no cache may replay to another client.
func refuse(w http.ResponseWriter, status int) {
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, http.StatusText(status), status)
}
