package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/http"
	"strings"
	"time"
)

// An event is one of those that the model streams. Only the last has the usage.
type event struct {
	Text  string `json:"text,omitempty"`
	Usage *usage `json:"usage,omitempty"`
}

type usage struct {
	TotalTokens int64 `json:"total_tokens"`
}

// relay streams the model's answer to w, and returns the tokens that it used. If the stream breaks
// off before it says, that is the estimate, so that hanging up gains a client nothing.
func relay(ctx context.Context, w http.ResponseWriter, upstream string, q question) (used int64) {
	response, err := ask(ctx, upstream, q)
	if err != nil && ctx.Err() != nil {
		return q.estimate()
	} else if err != nil {
		log.Print(err)
		http.Error(w, "the model did not answer", http.StatusBadGateway)
		return 0
	}
	defer response.Body.Close()
	w.Header().Set("Content-Type", "text/event-stream")
	used = q.estimate()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		var e event
		if data, ok := bytes.CutPrefix(lines.Bytes(), []byte("data: ")); ok && json.Unmarshal(data, &e) == nil && e.Usage != nil {
			used = e.Usage.TotalTokens
		}
		_, _ = fmt.Fprintln(w, lines.Text())
		_ = http.NewResponseController(w).Flush()
	}
	return used
}

func ask(ctx context.Context, upstream string, q question) (*http.Response, error) {
	body, _ := json.Marshal(q) // it cannot fail
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, upstream, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err == nil && response.StatusCode != http.StatusOK {
		_ = response.Body.Close()
		return nil, fmt.Errorf("the model answered %s", response.Status)
	}
	return response, err
}

// startStandIn serves echo on loopback, and returns its URL.
func startStandIn() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	server := &http.Server{Handler: http.HandlerFunc(echo), ReadHeaderTimeout: 10 * time.Second}
	go func() { log.Fatal(server.Serve(listener)) }()
	return "http://" + listener.Addr().String(), nil
}

// echo stands in for the model. It repeats the prompt, and counts a word as a token.
func echo(w http.ResponseWriter, r *http.Request) {
	var q question
	if err := json.NewDecoder(r.Body).Decode(&q); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	words := strings.Fields(q.Prompt)
	answer := words[:min(int64(len(words)), max(q.MaxTokens, 0))]
	for _, word := range answer {
		send(w, event{Text: word})
	}
	send(w, event{Usage: &usage{int64(len(words) + len(answer))}})
}

func send(w http.ResponseWriter, e event) {
	data, _ := json.Marshal(e) // it cannot fail
	_, _ = fmt.Fprintf(w, "data: %s\n\n", data)
	_ = http.NewResponseController(w).Flush()
}
