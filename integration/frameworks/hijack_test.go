package frameworks_test

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func TestHijackedConnectionKeepsItsPlace(t *testing.T) {
	type middleware = func(http.Handler) http.Handler
	for name, route := range map[string]func(middleware, http.HandlerFunc) http.Handler{
		"chi": func(limit middleware, h http.HandlerFunc) http.Handler {
			router := chi.NewRouter()
			router.Use(limit)
			router.Get("/", h)
			return router
		},
		"gin": func(limit middleware, h http.HandlerFunc) http.Handler {
			gin.SetMode(gin.ReleaseMode)
			router := gin.New()
			router.Use(limitGin(limit))
			router.GET("/", func(c *gin.Context) { h(c.Writer, c.Request) })
			return router
		},
		"echo": func(limit middleware, h http.HandlerFunc) http.Handler {
			e := echo.New()
			e.Use(echo.WrapMiddleware(limit))
			e.GET("/", func(c *echo.Context) error { h(c.Response(), c.Request()); return nil })
			return e
		},
	} {
		t.Run(name, func(t *testing.T) {
			limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Concurrency(1, time.Hour)}})
			require.NoError(t, err)
			defer limiter.Close()
			limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter})
			require.NoError(t, err)
			open, returned := make(chan net.Conn, 3), make(chan struct{}, 3)
			router := route(limit, func(w http.ResponseWriter, _ *http.Request) {
				control := http.NewResponseController(w)
				assert.NoError(t, control.SetWriteDeadline(time.Time{}))
				if conn, _, err := control.Hijack(); assert.NoError(t, err) {
					open <- conn
					_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
				}
			})
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				router.ServeHTTP(w, r)
				returned <- struct{}{}
			}))
			defer server.Close()
			connect := func() int {
				res, err := server.Client().Get(server.URL)
				require.NoError(t, err)
				require.NoError(t, res.Body.Close())
				<-returned
				return res.StatusCode
			}

			require.Equal(t, http.StatusSwitchingProtocols, connect())
			require.Equal(t, http.StatusTooManyRequests, connect())
			require.NoError(t, (<-open).Close())
			require.Equal(t, http.StatusSwitchingProtocols, connect())
			require.NoError(t, (<-open).Close())
		})
	}
}
