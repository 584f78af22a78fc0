package frameworks_test

import (
	"net/http"

	"github.com/labstack/echo/v5"
)

func Example_echo() {
	limiter := newLimiter()
	defer limiter.Close()
	limit, err := newMiddleware(limiter)
	check(err)

	e := echo.New()
	e.Use(echo.WrapMiddleware(limit))
	e.GET("/", func(c *echo.Context) error { return c.String(http.StatusOK, "hello") })

	visit(e)
	// Output:
	// 192.0.2.1 200 "api";r=1;t=30 hello
	// 192.0.2.1 200 "api";r=0;t=30 hello
	// 192.0.2.1 429 "api";r=0;t=30 application/problem+json retry 30
	// 192.0.2.2 200 "api";r=1;t=30 hello
}
