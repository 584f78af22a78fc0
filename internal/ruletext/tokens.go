package ruletext

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// tokens is the unread part of a rule's text: lower-case words, numbers,
// and single other characters. No token is empty.
type tokens []string

func split(s string) tokens {
	var t tokens
	text := []rune(strings.ToLower(s) + "  ") // the padding ends every look ahead
	digit := func(i int) bool { return '0' <= text[i] && text[i] <= '9' }
	letter := func(i int) bool { return unicode.IsLetter(text[i]) }
	for i := 0; i < len(text); {
		start, c := i, text[i]
		i++
		switch {
		case unicode.IsSpace(c):
			continue
		case (c == '-' || c == '_') && start > 0 && letter(start-1) && letter(i): // "token-bucket"
			continue
		case letter(start):
			for letter(i) {
				i++
			}
		case digit(start), (c == '-' || c == '.') && digit(i):
			for digit(i) || strings.ContainsRune("_.,", text[i]) && digit(i+1) {
				i++
			}
		}
		t = append(t, string(text[start:i]))
	}
	return t
}

func isNumberToken(token string) bool { return strings.ContainsAny(token, "0123456789") }

// lastWord returns what follows the last space or comma of s, in its own case.
func lastWord(s string) string {
	words := strings.FieldsFunc(s, func(c rune) bool { return c == ',' || unicode.IsSpace(c) })
	if len(words) == 0 {
		return ""
	}
	return words[len(words)-1]
}

// peek returns the next token, or "" at the end.
func (t *tokens) peek() string {
	if len(*t) == 0 {
		return ""
	}
	return (*t)[0]
}

// accept consumes the next token if it is one of words.
func (t *tokens) accept(words ...string) bool {
	if len(*t) == 0 || !slices.Contains(words, t.peek()) {
		return false
	}
	*t = (*t)[1:]
	return true
}

func (t *tokens) unexpected(want, remedy string) error {
	if len(*t) == 0 {
		return fmt.Errorf("expected %s; %s", want, remedy)
	}
	return fmt.Errorf("expected %s, found %.40q; %s", want, t.peek(), remedy)
}

// number consumes a number token, and returns it without underscores.
func (t *tokens) number(what string) (string, error) {
	token := t.peek()
	if strings.Contains(token, ",") {
		return "", fmt.Errorf("the comma in %s %.40q is ambiguous; write thousands as 1000 or 1_000, and fractions with a point", what, token)
	}
	t.accept(token)
	return strings.ReplaceAll(token, "_", ""), nil
}

// count consumes a whole number, or the word for Unlimited.
func (t *tokens) count(what string) (int64, error) {
	if t.accept(unlimitedWord) {
		return Unlimited, nil
	}
	if !isNumberToken(t.peek()) {
		return 0, t.unexpected("a number for the "+what, "write [name=]LIMIT/PERIOD [algorithm] [burst N], as in 10/s burst 20")
	}
	digits, err := t.number(what)
	if err != nil {
		return 0, err
	}
	if strings.Contains(digits, ".") {
		return 0, fmt.Errorf("%s %.40q must be a whole number; round it, and write a thousand as 1000", what, digits)
	}
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s %.40q is out of range; use a positive number that fits an int64", what, digits)
	}
	return n, nil
}
