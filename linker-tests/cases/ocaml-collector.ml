(* The collector finds each frame's roots by looking its return address up in a table in .data. *)
(* cflags: -g *)
(* ldflags: -lm -ldl *)
(* moved: caml_oldify_one *)
type term = Const of int | Sum of term * term | Scale of int * term | Try of term * term | Named of string * term

exception Too_large of int

let rec grow depth seed =
  if depth = 0 then Const (seed mod 17)
  else
    match seed mod 4 with
    | 0 -> Sum (grow (depth - 1) (seed / 2 + 3), grow (depth - 1) (seed * 3 + 1))
    | 1 -> Scale (seed mod 5, grow (depth - 1) (seed + 6))
    | 2 -> Try (grow (depth - 1) (seed / 3), grow (depth - 1) (seed + 1))
    | _ -> Named (string_of_int seed, grow (depth - 1) (seed * 7 + 3))

let rec evaluate = function
  | Const n -> n
  | Sum (a, b) -> List.fold_left ( + ) 0 (List.map evaluate [ a; b ])
  | Scale (k, a) -> let v = k * evaluate a in if v > 60 then raise (Too_large v) else v
  | Try (a, b) -> (try evaluate a with Too_large v -> v mod 7 + evaluate b)
  | Named (name, a) -> String.length (name ^ string_of_int (evaluate a))

(* The call that reports a bad index is the last instruction of its function. *)
let[@inline never] pick (table : int array) index = table.(index)

let () =
  Printexc.record_backtrace true;
  Gc.set { (Gc.get ()) with Gc.minor_heap_size = 4096 };
  let sum = ref 0 in
  for seed = 1 to 3000 do
    sum := !sum + (try evaluate (grow 8 seed) with Too_large v -> v)
  done;
  let frames = try pick [| 1 |] !sum with Invalid_argument _ -> Printexc.(raw_backtrace_length (get_raw_backtrace ())) in
  assert (frames >= 2);
  Printf.printf "%d %d\n%!" !sum frames
