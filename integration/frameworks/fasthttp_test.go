package frameworks_test

import (
	"net"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func limitFast(limiter *weir.Limiter, ips *httplimit.IPResolver, next fasthttp.RequestHandler) fasthttp.RequestHandler {
	reporter := new(httplimit.Reporter)
	return func(ctx *fasthttp.RequestCtx) {
		var lines []string
		for _, line := range ctx.Request.Header.PeekAll(ips.Header()) {
			lines = append(lines, string(line))
		}
		d := limiter.Take(ips.Key(ctx.RemoteAddr().String(), lines), 1)
		reporter.Headers(limiter, d, ctx.Response.Header.Set)
		if d.Allowed {
			next(ctx)
			return
		}
		ctx.SetStatusCode(fasthttp.StatusTooManyRequests)
		ctx.SetContentType(httplimit.ProblemContentType)
		ctx.Response.Header.Set("Cache-Control", "no-store")
		ctx.SetBody(httplimit.Problem(d))
	}
}

func Example_fasthttp() {
	limiter := newLimiter()
	defer limiter.Close()
	ips, err := httplimit.NewIPResolver(httplimit.IPConfig{TrustedProxies: []string{"127.0.0.1"}})
	check(err)
	hello := func(ctx *fasthttp.RequestCtx) { ctx.SetBodyString("hello") }

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer listener.Close()
	go func() { _ = fasthttp.Serve(listener, limitFast(limiter, ips, hello)) }()
	visitURL("http://" + listener.Addr().String())
	// Output:
	// 192.0.2.1 200 "api";r=1;t=30 hello
	// 192.0.2.1 200 "api";r=0;t=30 hello
	// 192.0.2.1 429 "api";r=0;t=30 application/problem+json retry 30
	// 192.0.2.2 200 "api";r=1;t=30 hello
}
