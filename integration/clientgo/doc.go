// Package clientgo tests weir as the rate limiter of Kubernetes' client-go. It needs
// no cluster.
package clientgo
