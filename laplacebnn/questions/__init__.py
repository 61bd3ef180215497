"""What a fit is asked: effects, totals, and the rows that matter. Also several posteriors as one."""
