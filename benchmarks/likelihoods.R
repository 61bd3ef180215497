# The peers of likelihoods.py, for serve.R. Each gives the slope and its standard error.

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
