import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.LongStream;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQMessageProducer;
import org.apache.activemq.AsyncCallback;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;

/**
 * The load of {@code spanmq bench}, over JMS: {@code Load topic|queue PUBLISHER SUBSCRIBER...}.
 *
 * <p>It stays running, so that it is compiled as hot as its brokers. Each line on stdin, {@code SIZE
 * MILLISECONDS INFLIGHT THREADS}, starts a flat-out round, and is answered by a line of JSON. With
 * THREADS 0, one thread sends and does not wait. The rules are those of the crate {@code load}.
 */
final class Load {
    private static final int LEAD_BYTES = 4 << 20;
    /** An ActiveMQ spoke confirms many threads faster than it forwards, which would draw a round out. */
    private static final int THREADS_LEAD = 4096;
    private static final long PATIENCE_NANOS = 5_000_000_000L;
    private static final long LINGER_MS = 200;
    private static final int STAMP_BYTES = 16;

    private final boolean isQueue;
    private final String publisher;
    private final Destination destination;
    private final List<Sender> senders = new ArrayList<>();
    private final ExecutorService pool = Executors.newCachedThreadPool();
    private final AtomicInteger next = new AtomicInteger();
    private final List<Tally> tallies = new ArrayList<>();
    private int round;

    private Load(boolean isQueue, String publisher, List<String> subscribers) throws JMSException {
        this.isQueue = isQueue;
        this.publisher = publisher;
        destination = isQueue ? new ActiveMQQueue("bench") : new ActiveMQTopic("bench");
        senders.add(new Sender());
        for (String address : subscribers) {
            Tally tally = new Tally();
            tallies.add(tally);
            open(address).createConsumer(destination).setMessageListener(tally::count);
        }
    }

    public static void main(String[] args) throws Exception {
        // ActiveMQ's threads would keep the process alive.
        Thread.currentThread().setUncaughtExceptionHandler((thread, cause) -> {
            cause.printStackTrace();
            System.exit(1);
        });
        List<String> subscribers = List.of(args).subList(2, args.length);
        Load load = new Load("queue".equals(args[0]), args[1], subscribers);
        load.reachAll();
        BufferedReader lines =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            int[] words = Arrays.stream(line.split(" ")).mapToInt(Integer::parseInt).toArray();
            System.out.println(load.run(words[0], words[1] * 1_000_000L, words[2], words[3]));
        }
        System.exit(0);
    }

    private Session open(String address) throws JMSException {
        ActiveMQConnectionFactory factory = new ActiveMQConnectionFactory("tcp://" + address);
        factory.setCopyMessageOnSend(false);
        factory.setAlwaysSessionAsync(false);
        factory.setWatchTopicAdvisories(false);
        // Both of these acknowledge in batches, as spanmq's client does.
        factory.setOptimizeAcknowledge(isQueue);
        int acknowledge = isQueue ? Session.AUTO_ACKNOWLEDGE : Session.DUPS_OK_ACKNOWLEDGE;
        factory.getPrefetchPolicy().setQueuePrefetch(1024);
        Connection connection = factory.createConnection();
        connection.start();
        return connection.createSession(false, acknowledge);
    }

    /** Demand spreads after a consumer is made. The tallies count none of these probes. */
    private void reachAll() throws JMSException, InterruptedException {
        for (int tries = 0; !tallies.stream().allMatch(tally -> tally.hasHeard); tries++) {
            if (tries == 1200) {
                throw new IllegalStateException("no message got through");
            }
            senders.get(0).producer.send(senders.get(0).session.createBytesMessage());
            Thread.sleep(50);
        }
    }

    private String run(int size, long duration, int inflight, int threads) throws Exception {
        int count = Math.max(threads, 1);
        while (senders.size() < count) {
            senders.add(new Sender());
        }
        round++;
        next.set(0);
        tallies.forEach(tally -> tally.begin(round));
        Window window = isQueue && threads == 0 ? new Window(inflight) : null;
        int lead = threads == 0 ? LEAD_BYTES / size : THREADS_LEAD;
        long start = System.nanoTime();
        List<Callable<Long>> jobs = new ArrayList<>();
        for (Sender sender : senders.subList(0, count)) {
            jobs.add(() -> sender.sendUntil(start + duration, size, lead, window));
        }
        long busyNanos = 0;
        for (Future<Long> job : pool.invokeAll(jobs)) {
            busyNanos += job.get();
        }
        if (window != null) {
            window.drain();
        }
        return report(start, next.get(), (double) busyNanos / count / duration);
    }

    private int slowest() {
        return tallies.stream().mapToInt(tally -> tally.distinct).min().orElseThrow();
    }

    private String report(long start, int published, double senderBusy) throws InterruptedException {
        long ended = System.nanoTime();
        while (slowest() < published
                && System.nanoTime() - Math.max(ended, lastArrival()) < PATIENCE_NANOS) {
            Thread.sleep(5);
        }
        Thread.sleep(LINGER_MS);
        long[] micros = tallies.stream().flatMapToLong(Tally::takeMicros).sorted().toArray();
        return String.format(
                Locale.ROOT,
                "{\"rate\":%d,\"p50Us\":%d,\"p99Us\":%d,\"lost\":%d,\"duplicates\":%d,\"published\":%d,"
                        + "\"senderBusy\":%.3f}",
                Math.round(published * 1e9 / (lastArrival() - start)),
                micros[micros.length / 2],
                micros[(int) (micros.length * 0.99)],
                tallies.stream().mapToInt(tally -> published - tally.distinct).sum(),
                tallies.stream().mapToInt(tally -> tally.duplicates).sum(),
                published,
                senderBusy);
    }

    private long lastArrival() {
        return tallies.stream().mapToLong(tally -> tally.lastArrival).max().orElseThrow();
    }

    /** It has its own connection, since ActiveMQ stores one connection's messages one at a time. */
    private final class Sender {
        final Session session;
        final ActiveMQMessageProducer producer;

        Sender() throws JMSException {
            session = open(publisher);
            producer = (ActiveMQMessageProducer) session.createProducer(destination);
            producer.setDeliveryMode(isQueue ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT);
            producer.setDisableMessageTimestamp(true);
        }

        /** Gives the CPU time that it took. With no window, a persistent send waits for its confirm. */
        long sendUntil(long end, int size, int lead, Window window) throws JMSException, InterruptedException {
            long before = ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime();
            for (long now = System.nanoTime(); now - end < 0; now = System.nanoTime()) {
                if (next.get() - slowest() >= lead) {
                    LockSupport.parkNanos(isQueue && window == null ? 5_000_000 : 100_000);
                    continue;
                }
                BytesMessage message = session.createBytesMessage();
                ByteBuffer body = ByteBuffer.allocate(size).putInt(round).putInt(next.getAndIncrement());
                message.writeBytes(body.putLong(now).array());
                if (window == null) {
                    producer.send(message);
                } else {
                    window.enter();
                    producer.send(message, window);
                }
            }
            return ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() - before;
        }
    }

    /** The persistent messages that are not confirmed yet. */
    private static final class Window implements AsyncCallback {
        private final int size;
        private final Semaphore room;
        private final AtomicReference<JMSException> failure = new AtomicReference<>();

        Window(int size) {
            this.size = size;
            room = new Semaphore(size);
        }

        void enter() throws InterruptedException {
            room.acquire();
        }

        void drain() throws InterruptedException, JMSException {
            room.acquire(size);
            if (failure.get() != null) {
                throw failure.get();
            }
        }

        @Override
        public void onSuccess() {
            room.release();
        }

        @Override
        public void onException(JMSException cause) {
            failure.set(cause);
            room.release();
        }
    }

    /** What one consumer has seen in this round. */
    private static final class Tally {
        volatile boolean hasHeard;
        volatile int distinct;
        volatile int duplicates;
        volatile long lastArrival;
        private int round;
        private final BitSet seen = new BitSet();
        private LongStream.Builder micros = LongStream.builder();

        synchronized void begin(int next) {
            round = next;
            distinct = 0;
            duplicates = 0;
            seen.clear();
        }

        synchronized LongStream takeMicros() {
            LongStream taken = micros.build();
            micros = LongStream.builder();
            return taken;
        }

        synchronized void count(Message message) {
            hasHeard = true;
            ByteBuffer stamp = ByteBuffer.allocate(STAMP_BYTES);
            try {
                int read = ((BytesMessage) message).readBytes(stamp.array());
                if (read < STAMP_BYTES || stamp.getInt() != round) {
                    return;
                }
            } catch (JMSException cause) {
                throw new IllegalStateException(cause);
            }
            int number = stamp.getInt();
            if (seen.get(number)) {
                duplicates++;
                return;
            }
            seen.set(number);
            lastArrival = System.nanoTime();
            micros.add((lastArrival - stamp.getLong()) / 1000);
            distinct++;
        }
    }
}
