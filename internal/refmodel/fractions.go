package refmodel

import "math/big"

// These functions treat fractions as values: none changes its arguments.

func rat(n int64) *big.Rat       { return big.NewRat(n, 1) }
func add(x, y *big.Rat) *big.Rat { return new(big.Rat).Add(x, y) }
func sub(x, y *big.Rat) *big.Rat { return new(big.Rat).Sub(x, y) }
func mul(x, y *big.Rat) *big.Rat { return new(big.Rat).Mul(x, y) }
func quo(x, y *big.Rat) *big.Rat { return new(big.Rat).Quo(x, y) }
func less(x, y *big.Rat) bool    { return x.Cmp(y) < 0 }

func least(x, y *big.Rat) *big.Rat {
	if less(y, x) {
		return y
	}
	return x
}

func most(x, y *big.Rat) *big.Rat {
	if less(x, y) {
		return y
	}
	return x
}

func ceil(x *big.Rat) *big.Rat {
	n := new(big.Int).Add(x.Num(), x.Denom())
	return new(big.Rat).SetInt(n.Div(n.Sub(n, big.NewInt(1)), x.Denom()))
}

// RoundUp is ceil for a number that an int64 holds.
func RoundUp(x *big.Rat) int64 { return ceil(x).Num().Int64() }
