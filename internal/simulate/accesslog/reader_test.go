package accesslog

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/simulate/replay"
)

// base is 2026-03-04T10:00:00Z.
const base = 1772618400 * int64(1e9)

const (
	combinedLine = `203.0.113.17 - - [04/Mar/2026:10:00:00 +0000] "GET /a/b?q=1 HTTP/1.1" 200 512 "https://example.com/" "Mozilla/5.0 (X11; Linux x86_64) \"é\""`
	caddyLine    = `{"level":"info","ts":1772618400.0000000,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":"10.0.0.1","remote_port":"4120","client_ip":"203.0.113.17","proto":"HTTP/2.0","method":"GET","host":"example.com","uri":"/a/b?q=1","headers":{"Accept":["*/*"],"User-Agent":["Mozilla/5.0 (X11; Linux x86_64) \"\u00e9\""]},"tls":{"resumed":false,"version":772}},"bytes_read":0,"user_id":"","duration":0.0004,"size":512,"status":200,"resp_headers":{"Date":["x"]}}`
	traefikLine  = `{"ClientAddr":"10.0.0.1:4120","ClientHost":"203.0.113.17","DownstreamStatus":200,"RequestPath":"/a/b?q=1","StartLocal":"2026-03-04T11:00:00+01:00","StartUTC":"2026-03-04T10:00:00Z","level":"info","msg":"","request_User-Agent":"Mozilla/5.0 (X11; Linux x86_64) \"é\"","time":"2026-03-04T10:00:09Z"}`
	nginxLine    = `{"time_local": "04/Mar/2026:05:00:00 -0500", "remote_addr": "203.0.113.17", "request": "GET /a/b?q=1 HTTP/1.1", "http_user_agent": "Mozilla/5.0 (X11; Linux x86_64) \x22\xC3\xA9\x22"}`
	csvHeader    = "time,ip,path,User Agent,status"
	csvLine      = `2026-03-04T10:00:00Z,203.0.113.17,/a/b,"Mozilla/5.0 (X11; Linux x86_64) ""é""",200`
)

var samples = map[string]struct{ header, line string }{
	"combined": {"", combinedLine}, "caddy": {"", caddyLine}, "traefik": {"", traefikLine},
	"nginx": {"", nginxLine}, "csv": {csvHeader + "\n", csvLine},
}

// readAll returns each event as "milliseconds-since-base key cost".
func readAll(in io.Reader, o Options) (events []string, s replay.Input, err error) {
	r, err := NewReader(in, "log", o)
	if err != nil {
		return nil, s, err
	}
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			return events, r.Summary(), nil
		} else if err != nil {
			return events, r.Summary(), err
		}
		events = append(events, fmt.Sprintf("%d %s %d", (e.UnixNano-base)/1e6, e.Key, e.Cost))
	}
}

func zipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return b.String()
}

func wide(text string, order binary.AppendByteOrder) string {
	var b []byte
	for _, c := range utf16.Encode([]rune(text)) {
		b = order.AppendUint16(b, c)
	}
	return string(b)
}

func TestEveryFormatInEveryEncoding(t *testing.T) {
	const n, want = 600, `0 203.0.113.17|/a/b|Mozilla/5.0 (X11; Linux x86_64) "é" 1`
	for name, sample := range samples {
		text := sample.header + strings.Repeat(sample.line+"\n", n)
		for form, input := range map[string]string{
			"plain": text, "gzip": zipped(text[:99]) + zipped(text[99:]), "BOM": "\ufeff" + text,
			"CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "CR": strings.ReplaceAll(text, "\n", "\r"),
			"blank": strings.ReplaceAll("\n"+text, "\n", "\n \t\n"), "no final newline": text[:len(text)-1],
			"UTF-16LE": wide("\ufeff"+text, binary.LittleEndian), "UTF-16BE": wide("\ufeff"+text, binary.BigEndian),
		} {
			events, s, err := readAll(iotest.HalfReader(strings.NewReader(input)), Options{Key: "ip,path,user-agent"})
			require.NoError(t, err, "%s, %s", name, form)
			assert.Equal(t, strings.Repeat(want, n), strings.Join(events, ""), "%s, %s", name, form)
			assert.Empty(t, s.Problems, "%s, %s", name, form)
		}
	}
}

// A line cut anywhere gives the right event or none, and spares its neighbours.
func TestCutLines(t *testing.T) {
	for name, sample := range samples {
		for _, after := range []string{"", "\n" + sample.line + "\n"} {
			whole, counted := 1+len(after)/len(sample.line), 0
			for n := 1; n < len(sample.line); n++ {
				events, s, err := readAll(strings.NewReader(sample.header+sample.line+"\n"+sample.line[:n]+after), Options{})
				require.NoError(t, err)
				require.EqualValues(t, whole+1, s.Requests+s.Unreadable, "%s cut to %s", name, sample.line[:n])
				for _, e := range events {
					require.Equal(t, "0 203.0.113.17 1", e, "%s cut to %s", name, sample.line[:n])
				}
				counted += len(events) - whole
			}
			assert.Greater(t, counted, 40, name)
		}
	}
}

func TestReading(t *testing.T) {
	const at, one = " [04/Mar/2026:10:00:00 +0000] ", "0 203.0.113.17 1"
	for _, c := range []struct {
		text       string
		o          Options
		want       string
		unreadable int64
	}{
		{text: "example.com:443 " + combinedLine + ` "-" 0.003`, want: one},
		{text: "10.0.0.1:80 " + combinedLine, o: Options{Key: "field:host,ip"}, want: "0 10.0.0.1:80|203.0.113.17 1"},
		{text: "Mar  4 10:00:00 web nginx: " + combinedLine, want: one},
		{text: "client.example.com - -" + at, want: "0 client.example.com 1"},
		{text: "::1 - a|b [c]" + at + `"GET /x/../%61/ HTTP/1.0" 304 -`, o: Options{Key: "field:user,path", CostField: "bytes"}, want: `0 a\|b [c]|/a 0`},
		{text: combinedLine + ` "1.1.1.1, 2.2.2.2"`, o: Options{IPField: "x-forwarded-for"}, want: "0 2.2.2.2 1"},
		{text: combinedLine[5:] + "\n" + combinedLine, want: one, unreadable: 1},
		{text: combinedLine[:25] + combinedLine + "\n" + combinedLine, want: one, unreadable: 1},
		{text: caddyLine[21:] + "\n" + caddyLine, want: one, unreadable: 1},
		{text: `{"level":"info","ts":1772618400,"msg":"serving"}` + "\n" + strings.Replace(caddyLine, "log.access", "log.error", 1) + "\n" + caddyLine, want: one},
		{text: `{"level":"info","ts":1772618400,"logger":"admin","address":"127.0.0.1:2019"}` + "\n" + caddyLine, want: one},
		{text: "[\n" + `{"time":1772618400500,"key":"a","cost":3},` + "\n]", o: Options{CostField: "cost"}, want: "500 a 3"},
		{text: caddyLine, o: Options{Key: "field:request.host,header:accept", CostField: "size"}, want: "0 example.com|accept=*/* 512"},
		{text: "time,ip,x-key\n1772618400,::1,k\n1772618400,::1,", o: Options{Key: "header:X-Key"}, want: "0 X-Key=k 1;0 ::/64 1"},
		{text: "1772618400,a\n1772618401,b,3\n1772618401,c", want: "0 a 1;1000 b 3;1000 c 1"},
		{text: "1772618400,a,2\n1772618401,b\n", o: Options{CostField: "none"}, want: "0 a 1;1000 b 1"},
		{text: "1772618400,a,2\n1772618401,b\n", want: "0 a 2;1000 b 1"},
		{text: "a\t1772618400.25\t2\n", want: "250 a 2"},
		{text: "sep=;\nTraffic, March\n\nCost;Key;Time\n2,0;\"a;b\";1772618400,5\n;;\nCost;Key;Time\n1;c;1772618401\n", want: "500 a;b 2;1000 c 1"},
		{text: "time,key\n1772618400,a\nkey,time\nb,1772618401\n", want: "0 a 1;1000 b 1"},
		{text: `"time" ; "key"` + "\n" + `"1772618400" ; "a"`, want: "0 a 1"},
		{text: "time,key\n1772618400,5\" disk\n", want: `0 5" disk 1`},
		{text: `{"ts":1772618400,"key":["a","b"],"x":,"y":1}`, want: "0 a 1"},
		{text: "ann | 1772618400 | 3\n", want: "0 ann 3"},
		{text: "time,key\n1772618400,REDACTED\n1772618401,a\n", want: "1000 a 1", unreadable: 1},
		{text: commonLine + ` "-" "a "b"c"`, o: Options{Key: "user-agent"}, want: `0 a "b"c 1`},
		{text: "when,who\n1772618400,a\n", want: "0 a 1"},
		{text: "date,time,ip,status\n2026-03-04,10:00:01,::ffff:1.2.3.4,200\n", want: "1000 1.2.3.4 1"},
		{text: "time,note,key\n1772618400,\"x\ny\",a\n1772618401,,b\n", o: Options{CostField: "none"}, want: "0 a 1;1000 b 1"},
		{text: "time,key\n1772618400,a,b\n1772618401,b\n", want: "1000 b 1", unreadable: 1},
		{text: "key,time\na,1772618400\nb,17726184", want: "0 a 1", unreadable: 1},
		{text: "key,time\na,2026-03-04T11:00:00+01:00\nb,2026-03-04T11:00:00", want: "0 a 1", unreadable: 1},
		{text: "618400,a\n1772618400,b\n", want: "0 b 1", unreadable: 1},
		{text: "x,y,1772618400,7\n", o: Options{Key: "field:2", CostField: "4"}, want: "0 y 7"},
		{text: "time,key,cost\n1772618400,a,-1\n1772618400,a,1.5\n1772618400,a,1 000\n1772618400,a,1.5E+01", want: "0 a 1000;0 a 15", unreadable: 2},
	} {
		events, s, err := readAll(strings.NewReader(c.text), c.o)
		assert.NoError(t, err, c.text)
		assert.Equal(t, c.want, strings.Join(events, ";"), c.text)
		assert.Equal(t, c.unreadable, s.Unreadable, c.text)
	}
}

// failure returns the error of a replay of one log.
func failure(t *testing.T, text string, o Options) error {
	r, err := NewReader(strings.NewReader(text), "log", o)
	if err == nil {
		_, err = replay.Run(t.Context(), replay.Config{Policies: [][]weir.Rule{{weir.PerSecond(1, 1)}}}, r)
	}
	return err
}

func TestErrorsNameTheCause(t *testing.T) {
	log := zipped(strings.Repeat(combinedLine+"\n", 99))
	for _, c := range []struct {
		text string
		o    Options
		want string
	}{
		{text: "", want: "log has no readable line: the file is empty"},
		{text: csvHeader, want: "only headers"},
		{text: "\nhello\n", want: "line 2: in no known format"},
		{text: wide(combinedLine, binary.LittleEndian), want: "byte order mark"},
		{text: log[:len(log)-12], want: "gzip data is cut short"},
		{text: zipped(log), want: "compressed twice"},
		{text: `{"level":"info","ts":1,"msg":"serving"}`, want: "no address or key field"},
		{text: log[:5], want: "gzip data is cut short"},
		{text: "\x28\xb5\x2f\xfd", want: "zstd"},
		{text: "[" + nginxLine + "," + nginxLine + "]", want: "jq -c"},
		{text: `{"when":1772618400,"ip":"::1"}`, want: "--time-field"},
		{text: "time,a,b\n1772618400,x,y\n", want: "--key field:NAME"},
		{text: "time,key,key\n1772618400,x,y\n", want: "two columns"},
		{text: "time,key\n03/04/2026 10:00:00,a\n", want: "line 2: the date in \"03/04/2026 10:00:00\" could"},
		{text: "time,key\n46085.41,a\n", want: "day number"},
		{text: "time;key;cost\n1772618400;a;1.000\n", want: "thousands or decimals"},
		{text: combinedLine[:76], o: Options{Key: "ip,user-agent"}, want: "no User-Agent"},
		{text: combinedLine, o: Options{Key: "field:nope"}, want: `no field named "nope"`},
		{text: `{"ts":1,"ip":"::1"}`, o: Options{Key: "user-agent"}, want: "no User-Agent"},
		{text: caddyLine, o: Options{CostField: "nope"}, want: `no field named "nope"`},
	} {
		assert.ErrorContains(t, failure(t, c.text, c.o), c.want)
	}
}

func TestLongLines(t *testing.T) {
	pad := func(n int) string { return combinedLine + " " + strings.Repeat("x", n-1-len(combinedLine)) + "\r\n" }
	text := pad(20<<20) + pad(maxLine) + pad(maxLine+1) + "bad\r\n" + combinedLine
	_, s, err := readAll(strings.NewReader(text), Options{ShowKeys: true})
	require.NoError(t, err, "the scanner's buffer cannot grow")
	assert.Equal(t, []int64{5, 2, 3, 2}, []int64{s.Lines, s.Requests, s.Unreadable, s.TooLong})
	assert.Equal(t, replay.Problem{Line: 4, Reason: "cut short, or not in the format combined+", Text: "bad"}, s.Problems[2])
}

func TestLineNumbersWhenReadsSplitCRLF(t *testing.T) {
	l := newLines(iotest.OneByteReader(strings.NewReader("a\r\n\r\nb\rc\nd")))
	assert.False(t, l.fill(5))
	assert.Equal(t, []line{{text: "a", number: 1}, {text: "b", number: 3}, {text: "c", number: 4}, {text: "d", number: 5, open: true}}, l.queue)
}

func TestSpellingsOfAnAddressShareAKey(t *testing.T) {
	for text, want := range map[string]string{
		"1.2.3.4:80": "1.2.3.4", " 1.2.3.4 ": "1.2.3.4", "::ffff:1.2.3.4": "1.2.3.4", "[::FFFF:102:304]:80": "1.2.3.4", "9.9.9.9, 1.2.3.4": "1.2.3.4", "64:ff9b::102:304": "1.2.3.4",
		"2001:DB8::1": "2001:db8::/64", "2001:0db8:0:0:1:2:3:4": "2001:db8::/64", "[2001:db8::2%eth0]:443": "2001:db8::/64",
		"user:42": "user:42", "@ann": "@ann", "unknown": "unknown",
	} {
		events, _, err := readAll(strings.NewReader(`{"ts":1772618400,"ip":"`+text+`"}`), Options{})
		require.NoError(t, err)
		assert.Equal(t, []string{"0 " + want + " 1"}, events)
	}
}

func FuzzReader(f *testing.F) {
	for _, sample := range samples {
		for key := range uint8(4) {
			f.Add(sample.header+sample.line+"\n"+sample.line, key)
		}
	}
	f.Add("sep=;\nTitle\nkey;time;cost\n\"a\nb\";1,5;2\n", uint8(0))
	for _, c := range formatSamples {
		f.Add(c.line, uint8(1))
	}
	for _, wrap := range wrappings {
		f.Add(wrap(combinedLine), uint8(0))
	}
	f.Fuzz(checkInvariants)
}

func checkInvariants(t *testing.T, text string, key uint8) {
	keys := []string{"ip", "ip,path,user-agent", "header:referer,field:user", "field:2"}
	r, err := NewReader(strings.NewReader(text), "log", Options{Key: keys[int(key)%len(keys)]})
	if err != nil {
		return
	}
	for e, err := r.Next(); err == nil; e, err = r.Next() {
		require.True(t, e.UnixNano >= 0 && e.UnixNano < endOfTime*1e9 && e.Cost >= 0, "%q gave %+v", text, e)
	}
	s := r.Summary()
	require.LessOrEqual(t, s.Requests+s.Unreadable, s.Lines, "%q", text)
}

func TestDamagedLogs(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	marks := strings.Split(`"|""|\|\u|\x|,|;|[|]|{|}|:| |%|.|e|9|`+"\n|\r|\t|\x00|\u00a0|\f|", "|")
	logs := []string{combinedLine, caddyLine, nginxLine, csvHeader + "\n" + csvLine, "1772618400.5;a;2", "key,time\n\"a\",4.3.2026 10:00"}
	for _, name := range slices.Sorted(maps.Keys(formatSamples)) {
		logs = append(logs, formatSamples[name].line)
	}
	for range 1000 {
		text := strings.Repeat(logs[random.IntN(len(logs))]+"\n", 3)
		for range random.IntN(12) {
			i := random.IntN(len(text) + 1)
			text = text[:i] + marks[random.IntN(len(marks))] + text[min(len(text), i+random.IntN(3)*random.IntN(9)):]
		}
		checkInvariants(t, text, uint8(random.IntN(4)))
	}
}

// endless repeats its text.
type endless struct {
	text string
	pos  int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.text[e.pos:])
	e.pos = (e.pos + n) % len(e.text)
	return n, nil
}

func BenchmarkNext(b *testing.B) {
	for _, name := range []string{"combined", "caddy", "traefik", "nginx", "csv"} {
		var text strings.Builder
		for i := range 6000 { // ten lines a second
			clock := fmt.Sprintf(":%02d:%02d", i/600, i/10%60)
			text.WriteString(strings.ReplaceAll(samples[name].line, ":00:00", clock) + "\n")
		}
		for _, key := range []string{"ip", "ip,user-agent"} {
			b.Run(name+"/"+key, func(b *testing.B) {
				r, err := NewReader(io.MultiReader(strings.NewReader(samples[name].header), &endless{text: text.String()}), name, Options{Key: key})
				require.NoError(b, err)
				b.ReportAllocs()
				for b.Loop() {
					if _, err := r.Next(); err != nil {
						b.Fatal(err)
					}
				}
				require.Zero(b, r.Summary().Unreadable)
			})
		}
	}
}
