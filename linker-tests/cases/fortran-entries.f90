! ENTRY statements, alternate returns, computed GO TO, and an internal procedure that is passed as an argument.
! cflags: -O2 -std=legacy -fno-inline
! modes: pie static
! moved: classify_ integrate_
subroutine tally(amount, total)
  integer :: amount, total
  integer, save :: sum = 0
  sum = sum + amount
entry halve(amount, total)
  if (mod(sum, 2) == 0) sum = sum / 2
entry peek(amount, total)
  total = sum
end

subroutine classify(n, weight, *, *)
  integer :: n, weight
  go to (10, 20, 30, 40, 50, 60), mod(n, 7)
  return 2
10 weight = weight + 3
20 weight = ieor(weight, n)
  return
30 weight = weight * 5
  return 1
40 call tally(n, weight)
50 weight = weight - n / 3
  return 1
60 call halve(n, weight)
end

integer function integrate(f, last)
  integer, external :: f
  integrate = 0
  do i = 1, last
    integrate = integrate + f(i)
  end do
end

program main
  integer :: weight = 1, early = 0, late = 0, total
  do n = 1, 2000
    weight = mod(weight, 10007)
    call classify(n, weight, *1, *2)
    cycle
1   early = early + 1
    cycle
2   late = late + 1
  end do
  call peek(0, total)
  if (late /= 285 .or. integrate(square, 10) /= 385) error stop
  print '(4(i0, 1x))', weight, early, late, total
contains
  integer function square(i)
    square = i * i
  end function
end
