// Package simulate checks the totals of the weir simulate binary against an
// independent count, on logs that nginx wrote under load, and against the
// picture in the docs.
package simulate
