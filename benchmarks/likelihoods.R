# The peers of likelihoods.py. For each data set's name on a line of input, fit it and print the slope, its standard
# error, and the CPU seconds of one fit.

sets <- lapply(jsonlite::fromJSON(commandArgs(TRUE)), function(set) as.data.frame(set$data))

from_glm <- function(fit) coef(summary(fit))["x", 1:2]
from_tmb <- function(fit) coef(summary(fit))$cond["x", 1:2]
fits <- list(
  menarche = function(rows) from_glm(glm(cbind(y, trials - y) ~ x, binomial, rows)),
  insurance = function(rows) from_glm(glm(y ~ x + offset(log(exposure)), poisson, rows)),
  lung = function(rows) summary(survival::survreg(survival::Surv(y, event) ~ x, rows))$table["x", 1:2],
  wine = function(rows) from_glm(ordinal::clm(ordered(y) ~ x, data = rows)),
  ozone = function(rows) from_tmb(glmmTMB::glmmTMB(y ~ x, rows, Gamma("log"))),
  swiss = function(rows) from_tmb(glmmTMB::glmmTMB(y ~ x, rows, glmmTMB::beta_family())),
  salamanders = function(rows) from_tmb(glmmTMB::glmmTMB(y ~ x, rows, poisson, ziformula = ~1))
)

input <- file("stdin", "r")
while (length(name <- readLines(input, 1))) {
  # R's clock counts milliseconds, so a short fit is repeated.
  count <- 0
  seconds <- 0
  while (seconds < 0.05) {
    start <- proc.time()
    slope <- fits[[name]](sets[[name]])
    seconds <- seconds + sum((proc.time() - start)[1:2])
    count <- count + 1
  }
  cat(slope, seconds / count, "\n")
  flush(stdout())
}
