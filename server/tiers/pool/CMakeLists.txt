kvloft_library(pool kvloft_arena kvloft_numa kvloft_tier)
