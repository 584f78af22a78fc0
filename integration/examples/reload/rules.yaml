rules:
  - rate=10/s burst 20
  - daily=1000/day
