"""From scores and their permutations to p-values, intervals and population claims."""
