name: age
# The last year of each range but the last: 0-10, 11-20, and 21 up.
age_limits: [10, 20]
# Selected inside each training set. The paper's own form is overlap 0 and trust 1.
overlap: [0, 5]
trust: [0.25, 0.5, 0.75, 1]
least_photos: 30
soft: false
