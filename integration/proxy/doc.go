// Package proxy tests the weir proxy binary behind nginx and HAProxy and under
// load from wrk, and reads its headers with an independent parser.
package proxy
