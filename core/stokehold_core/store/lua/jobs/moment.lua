-- ARGV: models. Replies a time that parts the jobs which they have now from all that come later.

for i = 3, #ARGV do
  for _, step in ipairs(STEPS) do note_arrivals(ARGV[i], step) end
end
return string.format('%.6f', now)
