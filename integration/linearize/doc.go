// Package linearize checks that a limiter with one rule is linearizable. It
// holds only tests, which record concurrent calls and have porcupine search for
// an order in which a sequential model gives the same decisions.
package linearize
