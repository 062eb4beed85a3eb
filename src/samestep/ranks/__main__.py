"""A rank empties this module and runs the script in it, so nothing else may live here."""

from samestep.ranks.host import main

main()
