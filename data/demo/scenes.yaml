# The demo dataset. The `dataset` stage draws these scenes into data/out/drawn and captions them.
scenes: 1000
seed: 0

shapes: [circle, square, triangle, star, cross, heart]
colours:
  red: "#e02f2f"
  yellow: "#f7cf1d"
  green: "#27a84a"
  blue: "#2468e5"
  purple: "#a23bd1"
backgrounds:
  white: "#f7f5f0"
  black: "#17181c"

# A scene gets one caption for each wording. {first} is the only, upper or left shape: "red circle".
arrangements:
  alone:
    share: 0.5
    wordings:
      - A {first} on a {background} background.
      - A large {first} on a {background} background.
      - There is a {first} on a {background} background.
      - A single {first} in the middle of a {background} picture.
      - A {background} picture with one big {first}.
  stacked:
    share: 0.25
    wordings:
      - A {first} above a {second} on a {background} background.
      - A {second} below a {first} on a {background} background.
      - There is a {first} above a {second}.
      - A {first} sits over a {second}.
      - A {background} picture with a {first} above a {second}.
  side_by_side:
    share: 0.25
    wordings:
      - A {first} beside a {second} on a {background} background.
      - A {second} beside a {first} on a {background} background.
      - There is a {first} next to a {second}.
      - A {second} and a {first} side by side.
      - A {background} picture with a {first} beside a {second}.
