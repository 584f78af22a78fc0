package frameworks_test

import (
	"bufio"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

func limitGin(limit func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		passed := false
		limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request, c.Writer, passed = r, ginWriter{c.Writer, w}, true
			c.Next()
			if c.Writer.Written() || c.Writer.Status() != http.StatusOK {
				w.WriteHeader(c.Writer.Status()) // tells Config.Refund the status
			}
		})).ServeHTTP(c.Writer, c.Request)
		if !passed {
			c.Abort() // or gin would run the remaining handlers
		}
	}
}

// A ginWriter hijacks through the middleware, so that the connection keeps its place.
type ginWriter struct {
	gin.ResponseWriter
	limited http.ResponseWriter
}

func (w ginWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.limited).Hijack()
}

func (w ginWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func Example_gin() {
	limiter := newLimiter()
	defer limiter.Close()
	limit, err := newMiddleware(limiter)
	check(err)
	gin.SetMode(gin.ReleaseMode)

	router := gin.New()
	router.Use(limitGin(limit))
	router.GET("/", func(c *gin.Context) { c.String(http.StatusOK, "hello") })

	visit(router)
	// Output:
	// 192.0.2.1 200 "api";r=1;t=30 hello
	// 192.0.2.1 200 "api";r=0;t=30 hello
	// 192.0.2.1 429 "api";r=0;t=30 application/problem+json retry 30
	// 192.0.2.2 200 "api";r=1;t=30 hello
}
