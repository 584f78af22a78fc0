package frameworks_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
)

// Each router answers 200 at /good and 401 at /bad, in its own idiom.
func TestRefundSeesTheStatus(t *testing.T) {
	for name, route := range map[string]func(func(http.Handler) http.Handler) http.Handler{
		"gin": func(limit func(http.Handler) http.Handler) http.Handler {
			gin.SetMode(gin.ReleaseMode)
			router := gin.New()
			router.Use(limitGin(limit))
			router.GET("/good", func(c *gin.Context) { c.String(http.StatusOK, "hello") })
			router.GET("/bad", func(c *gin.Context) { c.AbortWithStatus(http.StatusUnauthorized) })
			return router
		},
		"gin, with errors answered further out": func(limit func(http.Handler) http.Handler) http.Handler {
			gin.SetMode(gin.ReleaseMode)
			router := gin.New()
			router.Use(func(c *gin.Context) {
				if c.Next(); len(c.Errors) > 0 {
					c.Status(http.StatusUnauthorized)
				}
			}, limitGin(limit))
			router.GET("/good", func(c *gin.Context) { c.String(http.StatusOK, "hello") })
			router.GET("/bad", func(c *gin.Context) { _ = c.Error(errors.New("wrong password")) })
			return router
		},
		"echo": func(limit func(http.Handler) http.Handler) http.Handler {
			e := echo.New()
			e.Use(echo.WrapMiddleware(limit))
			e.GET("/good", func(c *echo.Context) error { return c.String(http.StatusOK, "hello") })
			e.GET("/bad", func(*echo.Context) error { return echo.ErrUnauthorized })
			return e
		},
	} {
		limiter := newLimiter()
		defer limiter.Close()
		limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter, Refund: func(status int) bool { return status < 400 }})
		require.NoError(t, err)
		router := route(limit)
		var got []int
		for _, path := range []string{"/good", "/good", "/good", "/bad", "/bad", "/bad"} {
			w := httptest.NewRecorder()
			router.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
			got = append(got, w.Code)
		}
		assert.Equal(t, []int{200, 200, 200, 401, 401, 429}, got, name)
	}
}

// gin's Stream asserts that the writer is an http.CloseNotifier.
func TestRefundAroundAGinStream(t *testing.T) {
	limiter := newLimiter()
	defer limiter.Close()
	limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter, Refund: func(status int) bool { return status < 400 }})
	require.NoError(t, err)
	gin.SetMode(gin.ReleaseMode)
	router, clientGone := gin.New(), make(chan bool, 1)
	router.GET("/", func(c *gin.Context) {
		clientGone <- c.Stream(func(w io.Writer) bool { _, _ = io.WriteString(w, "more"); return true })
	})
	server := httptest.NewServer(limit(router))
	defer server.Close()

	res, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	start, err := io.ReadAll(io.LimitReader(res.Body, 8))
	require.NoError(t, errors.Join(err, res.Body.Close()))
	assert.Equal(t, "moremore", string(start))
	assert.True(t, <-clientGone)
	assert.EqualValues(t, 2, limiter.Peek("127.0.0.1", 1).Remaining)
}
